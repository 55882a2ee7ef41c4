// The functions that XLA calls. Each checks its arguments, and hands them to the kernels of the
// instruction set that Python chose.
#include <array>

#include "checks.h"
#include "threads.h"

namespace {

using Output = ffi::Result<Buffer>;

std::array<std::atomic<const Kernels*>, 8> instruction_sets{};

// Calls `call(kernels, threads)`, and turns a refusal into an error for XLA to raise.
template <class Call>
ffi::Error guarded(ffi::ThreadPool& pool, Size set, const Call& call) {
  try {
    const bool is_loaded = set >= 0 && set < Size(instruction_sets.size()) && instruction_sets[set];
    require(is_loaded, "the instruction set is not loaded");
    call(*instruction_sets[set], Share(pool).threads);
  } catch (const std::invalid_argument& refusal) {
    return ffi::Error::InvalidArgument(std::string("maxjax's kernel: ") + refusal.what());
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "maxjax's kernel is out of memory"};
  }
  return ffi::Error::Success();
}

ffi::Error convolve(ffi::ThreadPool pool, Size set, Buffer x, Buffer sizes, Buffer weights,
                    ffi::RemainingArgs operands, Output y, Numbers geometry, Numbers actions,
                    bool by_squares) {
  return guarded(pool, set, [&](const Kernels& kernels, const Threads& threads) {
    const Images images = images_of(x, sizes, *y, geometry);
    const Size taps = images.down.size * images.across.size, outputs = dim(*y, 3);
    require(taps <= kLongest && images.channels > 0, "a filter is too large, or has no channel");
    float* out = floats_of(*y, {dim(*y, 0), dim(*y, 1), dim(*y, 2), outputs});
    if (y->element_count() == 0) return;
    const Size rows = Size(y->element_count()) / outputs, depth = taps * images.channels;
    const Matrices panels = float_panels(weights, 1, outputs, depth);
    const bool is_wide = panels.element == Element::kFloat32;
    const std::vector<Step> steps = steps_of(actions, operands, rows, outputs);
    const auto is_three = [](const Window& w) { return w.size == 3 && w.stride * w.dilation == 1; };
    require(!by_squares || (is_three(images.down) && is_three(images.across) && is_wide),
            "Winograd's form is for 3x3 filters of float32");
    const TrueRows used = true_pixels(images, *y);
    if (used.count == 0) return;
    (by_squares ? kernels.convolve_by_squares : kernels.convolve)(
        {images,
         panels.data,
         panels.element,
         {out, used, outputs, steps.data(), Size(steps.size())}},
        threads);
  });
}

ffi::Error multiply_quantized(ffi::ThreadPool pool, Size set, Buffer x, Buffer sizes,
                              Buffer weights, ffi::RemainingArgs operands, Output y, Size code,
                              Numbers actions) {
  return guarded(pool, set, [&](const Kernels& kernels, const Threads& threads) {
    const Encoding encoding = member_of(code, Encoding::kQ6_K);
    const Size batch = dim(x, 0), length = dim(x, 1), depth = dim(x, 2), outputs = dim(*y, 2);
    const void* records = block_panels(weights, 1, outputs, depth, encoding).data;
    const std::vector<Step> steps = steps_of(actions, operands, batch * length, outputs);
    const Result result{floats_of(*y, {batch, length, outputs}), true_rows(sizes, batch, length),
                        outputs, steps.data(), Size(steps.size())};
    const QuantizedProduct call{floats_of(x, {batch, length, depth}), depth, records, encoding,
                                result};
    if (result.rows.count > 0 && outputs > 0) kernels.multiply_quantized(call, threads);
  });
}

// Multiplies the next `counts[i]` rows by matrix i. A `code` below 0 stands for floats.
ffi::Error multiply_groups(ffi::ThreadPool pool, Size set, Buffer x, Buffer counts, Buffer weights,
                           Output y, Size code) {
  return guarded(pool, set, [&](const Kernels& kernels, const Threads& threads) {
    const Size rows = dim(x, 0), depth = dim(x, 1), outputs = dim(*y, 1), groups = dim(counts, 0);
    require(depth > 0 && outputs > 0, "a matrix is empty");
    const Encoding encoding = member_of(std::max<Size>(code, 0), Encoding::kQ6_K);
    const Matrices matrices = code < 0 ? float_panels(weights, groups, outputs, depth)
                                       : block_panels(weights, groups, outputs, depth, encoding);
    const auto* given = static_cast<const std::int32_t*>(data_of(counts, ffi::S32, {groups}));
    const float* in = floats_of(x, {rows, depth});
    float* out = floats_of(*y, {rows, outputs});
    for (Size i = 0, first = 0, count = 0; i < groups; ++i, first += count) {
      count = std::clamp<Size>(given[i], 0, rows - first);
      if (count == 0) continue;
      const char* matrix = matrices.data + i * matrices.bytes;
      const Result result{out + first * outputs, {count, count, count}, outputs, nullptr, 0};
      if (code >= 0) {
        kernels.multiply_quantized({in + first * depth, depth, matrix, encoding, result}, threads);
        continue;
      }
      const Window pixel{1, 1, 1, 1, 1, 1, 0};
      const Images pixels{in + first * depth, count, depth, pixel, pixel};
      kernels.convolve({pixels, matrix, matrices.element, result}, threads);
    }
  });
}

ffi::Error attend(ffi::ThreadPool pool, Size set, Buffer query, Buffer keys, Buffer values,
                  Buffer spans, Buffer table, Buffer key_part, Buffer value_part, Buffer bias,
                  Buffer sinks, Output y, Numbers key_view, Numbers value_view, Size parts,
                  Size window, Size chunk, float scale, bool leaks) {
  return guarded(pool, set, [&](const Kernels& kernels, const Threads& threads) {
    const View key = view_of(keys, key_view), value = view_of(values, value_view);
    const Size batch = dim(query, 0), length = dim(query, 1), heads = dim(query, 2);
    const Size width = dim(query, 3), value_width = dim(*y, 3);
    const Size all = key.sizes[0], key_heads = key.sizes[2];
    float* out = floats_of(*y, {batch, length, heads, value_width});
    if (y->element_count() == 0) return;
    const Pages pages =
        pages_of(all, parts, key.sizes[1], {number_in(key_part), number_in(value_part)});
    require(key_heads > 0 && heads % key_heads == 0, "the heads are not whole groups");
    require(window >= 0 && chunk > 0, "a window or a chunk is out of range");
    Heads mask{};
    const Size most_keys = bias.element_count() > 0 ? dim(bias, 3) : kLongest;
    if (bias.element_count() > 0) {
      const std::int64_t view[] = {dim(bias, 0), dim(bias, 1), dim(bias, 2), most_keys, 0, 2, 1, 3};
      mask =
          heads_of(bias, view_of(bias, Numbers(view, 8)), {batch, length, heads, most_keys}, true);
      require(mask.element == Element::kFloat32, "a bias is float32");
    }
    const auto sequences = sequences_of(spans, table, batch * length, pages, most_keys);
    const Attention call{
        floats_of(query, {batch, length, heads, width}),
        part_of(heads_of(keys, key, {all, pages.size, key_heads, width}), key_part, pages),
        part_of(heads_of(values, value, {all, pages.size, key_heads, value_width}), value_part,
                pages),
        mask,
        sinks.element_count() > 0 ? floats_of(sinks, {heads}) : nullptr,
        out,
        {sequences.data(), Size(sequences.size()), pages.size},
        length,
        heads,
        key_heads,
        width,
        value_width,
        std::min(window, 2 * kLongest),
        chunk,
        scale,
        leaks};
    kernels.attend(call, threads);
  });
}

ffi::Error append(ffi::ThreadPool pool, Size set, Buffer old, Buffer tokens, Buffer spans,
                  Buffer table, Buffer part, Output y, Numbers numbers, Size parts) {
  return guarded(pool, set, [&](const Kernels& kernels, const Threads& threads) {
    const View view = view_of(old, numbers);
    const auto [all, page_size, heads, width] = view.sizes;
    const auto [page_stride, time_stride, head_stride, dim_stride] = view.strides;
    const Pages pages = pages_of(all, parts, page_size, {number_in(part)});
    const auto bytes = Size(ffi::ByteWidth(old.element_type()));
    require(bytes == 2 || bytes == 4, "a cache holds 16 or 32 bits");
    require(y->untyped_data() == old.untyped_data(), "a cache is updated in place");
    require(heads == 1 || width == 1 || head_stride == width * dim_stride, "the heads lie apart");
    auto sequences = sequences_of(spans, table, dim(tokens, 0), pages);
    for (Sequence& own : sequences) own.count = std::min(own.count, own.keys - own.start);
    const Append call{
        data_of(tokens, old.element_type(), {dim(tokens, 0), heads, width}),
        static_cast<char*>(y->untyped_data()) + part_of(part, pages) * page_stride * bytes,
        {sequences.data(), Size(sequences.size()), page_size},
        heads * width,
        page_stride * parts,
        time_stride,
        width == 1 ? head_stride : dim_stride,
        bytes};
    kernels.append(call, threads);
  });
}

// Leaves its result as it was allocated, so that the system lends a page only once it is written.
ffi::Error reserve(Output /*y*/) { return ffi::Error::Success(); }

ffi::Error normalize(ffi::ThreadPool pool, Size set, Buffer x, Buffer sizes, Buffer scale,
                     Buffer shift, Output y, float epsilon) {
  return guarded(pool, set, [&](const Kernels& kernels, const Threads& threads) {
    const Size batch = dim(x, 0), length = dim(x, 1), width = dim(x, 2);
    const Norm call{floats_of(x, {batch, length, width}),
                    floats_of(scale, {width}),
                    shift.element_count() > 0 ? floats_of(shift, {width}) : nullptr,
                    floats_of(*y, {batch, length, width}),
                    true_rows(sizes, batch, length),
                    width,
                    epsilon};
    if (y->element_count() > 0) kernels.normalize(call, threads);
  });
}

ffi::Error max_pool(ffi::ThreadPool pool, Size set, Buffer x, Buffer sizes, Output y,
                    Numbers geometry) {
  return guarded(pool, set, [&](const Kernels& kernels, const Threads& threads) {
    const Images images = images_of(x, sizes, *y, geometry);
    float* out = floats_of(*y, {dim(x, 0), dim(*y, 1), dim(*y, 2), images.channels});
    const Result result{out, true_pixels(images, *y), images.channels, nullptr, 0};
    if (result.rows.count > 0 && images.channels > 0) kernels.max_pool(images, result, threads);
  });
}

// Starts the signature of a handler that takes this many arrays.
template <int kArrays>
auto bind() {
  if constexpr (kArrays == 0) {
    return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<Size>("set");
  } else {
    return bind<kArrays - 1>().template Arg<Buffer>();
  }
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(maxjax_convolve, convolve,
                              bind<3>()
                                  .RemainingArgs()
                                  .Ret<Buffer>()
                                  .Attr<Numbers>("geometry")
                                  .Attr<Numbers>("actions")
                                  .Attr<bool>("by_squares"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    maxjax_multiply_quantized, multiply_quantized,
    bind<3>().RemainingArgs().Ret<Buffer>().Attr<Size>("encoding").Attr<Numbers>("actions"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(maxjax_multiply_groups, multiply_groups,
                              bind<3>().Ret<Buffer>().Attr<Size>("encoding"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(maxjax_attend, attend,
                              bind<9>()
                                  .Ret<Buffer>()
                                  .Attr<Numbers>("key_view")
                                  .Attr<Numbers>("value_view")
                                  .Attr<Size>("parts")
                                  .Attr<Size>("window")
                                  .Attr<Size>("chunk")
                                  .Attr<float>("scale")
                                  .Attr<bool>("leaks"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(maxjax_append, append,
                              bind<5>().Ret<Buffer>().Attr<Numbers>("view").Attr<Size>("parts"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(maxjax_reserve, reserve, ffi::Ffi::Bind().Ret<Buffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(maxjax_normalize, normalize,
                              bind<4>().Ret<Buffer>().Attr<float>("epsilon"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(maxjax_max_pool, max_pool,
                              bind<2>().Ret<Buffer>().Attr<Numbers>("geometry"));

// Makes some kernels the instruction set of this number, for calls on up to `cores` threads.
extern "C" void maxjax_use(int set, const Kernels* kernels, int cores) {
  instruction_sets.at(set) = kernels;
  Share::cores = cores;
}

// Returns the number of the widest instruction set that this processor runs: see library.py.
extern "C" int maxjax_widest_set() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl")) {
    return 1;
  }
  return __builtin_cpu_supports("avx512vnni") ? 3 : 2;
#else
  return 0;
#endif
}

#pragma GCC visibility pop
