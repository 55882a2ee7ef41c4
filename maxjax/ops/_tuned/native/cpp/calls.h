// What the handlers ask of the kernels. The handlers are built once and check every size. The
// kernels are built once for each instruction set, trust these sizes, and know nothing of XLA.
#pragma once

#include <cstdint>

using Size = std::int64_t;

// A packed matrix keeps this many outputs side by side, whatever the instruction set.
constexpr Size kPanel = 16;
// Quantized weights share a scale among this many inputs, at most.
constexpr Size kGroup = 32;

// The numbers of these three enums are those in codes.py.
enum class Element : std::uint8_t { kFloat32, kBFloat16, kFloat16 };
enum class Encoding : std::uint8_t { kQ4_0, kQ4_1, kQ5_0, kQ5_1, kQ8_0, kQ4_K, kQ5_K, kQ6_K };
enum class Action : std::uint8_t { kAdd, kMultiply, kRelu, kSilu, kGelu, kGeluTanh };

struct BlockSize {
  Size inputs, bytes;
};
constexpr BlockSize kBlockSizes[] = {{32, 18}, {32, 20},   {32, 22},   {32, 24},
                                     {32, 34}, {256, 144}, {256, 176}, {256, 210}};

// Runs `task(data, i)` for each i below `count`, on up to `available` threads.
struct Threads {
  Size available;
  void (*run)(const Threads& threads, Size count, void (*task)(const void*, Size),
              const void* data);
  void* pool;
};

// Something that is done to a product's results before they are stored.
struct Step {
  Action action;
  const float* operand;  // of kAdd and kMultiply
  Size stride;           // between its rows: 0 for a bias
};

// The rows of a padded array that hold data: the first `used` of every `stride`, in the first
// `used_lines` of every `lines` such runs. There are `count` in all.
struct TrueRows {
  Size count, used, stride, used_lines = 1, lines = 1;
  [[nodiscard]] Size place(Size row) const {
    if (used == stride && used_lines == lines) return row;
    const Size line = row / used;
    return (line / used_lines * lines + line % used_lines) * stride + row % used;
  }
};

// The result of a product. Its padding is not written.
struct Result {
  float* data;
  TrueRows rows;
  Size outputs;
  const Step* steps;
  Size step_count;
};

// A window that slides along an axis of `length` pixels, and takes `count` places. With its
// padding, which is never read, the axis has `room` pixels.
struct Window {
  Size room, length, count, size, stride, dilation, before;
};

// `[batch, height, width, channels]` images, and the windows on them.
struct Images {
  const float* data;
  Size batch, channels;
  Window down, across;
};

// A convolution. A matrix product is one of images that have a single pixel.
// The weights are `[panels, depth, kPanel]`, but bfloat16 is `[panels, depth / 2, kPanel, 2]`.
// With 16 bits, the depth is rounded up to be even.
struct Convolution {
  Images x;
  const void* weights;
  Element element;
  Result result;
};

// The weights are `[panels, blocks]` records: see encodings.h.
struct QuantizedProduct {
  const float* x;
  Size depth;
  const void* weights;
  Encoding encoding;
  Result result;
};

// An operand of attention. The strides count elements.
struct Heads {
  const void* data;
  Element element;
  Size page_stride, time_stride, head_stride, dim_stride;
};

// One sequence of a step. Without a cache, that is a row of the batch, and its one page.
struct Sequence {
  Size first, count;  // the rows of its new tokens
  Size room;          // the rows up to the next sequence, in which `filler` follows the results
  Size start, keys;   // the position of its first new token, and how many positions it has
  const std::int32_t* pages;
  float filler;
};

struct Sequences {
  const Sequence* data;
  Size count, page_size;
};

// `query` and `result` are `[rows, heads, dim]`.
struct Attention {
  const float* query;
  Heads keys, values;
  // float32 or absent. Row r reads its page r / length at the time r % length, its dim is the
  // key's position, and -inf hides a key.
  Heads bias;
  const float* sinks;  // a score for each head that has no value, or absent
  float* result;
  Sequences sequences;
  Size length, heads, key_heads, dim, value_dim;
  Size window;  // how many keys a query sees, up to its own position; 0 for all, later ones too
  Size chunk;   // it sees none before the last multiple of this
  float scale;
  // Whether an infinity or a NaN among the hidden values reaches the result, as 0 times itself.
  bool leaks;
};

// Stores `[rows, width]` tokens into pages. The strides count elements.
struct Append {
  const void* tokens;
  void* pages;
  Sequences sequences;
  Size width, page_stride, time_stride, line_stride, element_bytes;
};

// Each row becomes `row / sqrt(mean(row²) + epsilon) * scale`. With a shift, it is centred first.
struct Norm {
  const float *x, *scale, *shift;
  float* result;
  TrueRows rows;
  Size width;
  float epsilon;
};

struct Kernels {
  void (*convolve)(const Convolution&, const Threads&);
  void (*convolve_by_squares)(const Convolution&, const Threads&);  // 3×3 of float32, by steps of 1
  void (*multiply_quantized)(const QuantizedProduct&, const Threads&);
  void (*attend)(const Attention&, const Threads&);
  void (*append)(const Append&, const Threads&);
  void (*normalize)(const Norm&, const Threads&);
  void (*max_pool)(const Images&, const Result&, const Threads&);
};
