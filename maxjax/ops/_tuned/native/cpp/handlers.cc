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

Size panels_in(Size outputs) { return (outputs + kPanel - 1) / kPanel; }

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
    const bool is_paired = weights.element_type() == ffi::U32;
    const void* panels = data_of(weights, is_paired ? ffi::U32 : ffi::F32,
                                 {panels_in(outputs), is_paired ? (depth + 1) / 2 : depth, kPanel});
    const std::vector<Step> steps = steps_of(actions, operands, rows, outputs);
    const auto is_three = [](const Window& w) { return w.size == 3 && w.stride * w.dilation == 1; };
    require(!by_squares || (is_three(images.down) && is_three(images.across) && !is_paired),
            "Winograd's form is for 3x3 filters of float32");
    const TrueRows used = true_pixels(images, *y);
    if (used.count == 0) return;
    (by_squares ? kernels.convolve_by_squares : kernels.convolve)(
        {images,
         panels,
         is_paired ? Element::kBFloat16 : Element::kFloat32,
         {out, used, outputs, steps.data(), Size(steps.size())}},
        threads);
  });
}

ffi::Error multiply_quantized(ffi::ThreadPool pool, Size set, Buffer x, Buffer sizes,
                              Buffer weights, ffi::RemainingArgs operands, Output y, Size code,
                              Numbers actions) {
  return guarded(pool, set, [&](const Kernels& kernels, const Threads& threads) {
    const Encoding encoding = member_of(code, Encoding::kQ6_K);
    const auto [inputs, bytes] = kBlockSizes[code];
    const Size batch = dim(x, 0), length = dim(x, 1), depth = dim(x, 2), outputs = dim(*y, 2);
    require(depth > 0 && depth % inputs == 0, "a row is not whole blocks");
    const void* records =
        data_of(weights, ffi::U32, {panels_in(outputs), depth / inputs, bytes * kPanel / 4});
    const std::vector<Step> steps = steps_of(actions, operands, batch * length, outputs);
    const Result result{floats_of(*y, {batch, length, outputs}), true_rows(sizes, batch, length),
                        outputs, steps.data(), Size(steps.size())};
    const QuantizedProduct call{floats_of(x, {batch, length, depth}), depth, records, encoding,
                                result};
    if (result.rows.count > 0 && outputs > 0) kernels.multiply_quantized(call, threads);
  });
}

ffi::Error attend(ffi::ThreadPool pool, Size set, Buffer query, Buffer keys, Buffer values,
                  Buffer spans, Buffer bias, Output y, Numbers key_view, Numbers value_view,
                  Size window, float scale, bool leaks) {
  return guarded(pool, set, [&](const Kernels& kernels, const Threads& threads) {
    const View key = view_of(keys, key_view);
    const Size batch = dim(query, 0), length = dim(query, 1), heads = dim(query, 2);
    const Size width = dim(query, 3), value_width = dim(*y, 3);
    const Size capacity = key.sizes[1], key_heads = key.sizes[2];
    require(key_heads > 0 && heads % key_heads == 0, "the heads are not whole groups");
    require(window >= 0 && capacity < kLongest - kPanel, "a window or a capacity is out of range");
    // These are data, and not sizes that XLA vouches for.
    const auto* given = static_cast<const std::int32_t*>(data_of(spans, ffi::S32, {batch, 3}));
    std::vector<std::int32_t> clamped(given, given + 3 * batch);
    for (Size i = 0; i < 3 * batch; ++i) {
      clamped[i] = std::int32_t(std::clamp<Size>(given[i], 0, i % 3 == 1 ? length : capacity));
    }
    Heads mask{};
    if (bias.element_count() > 0) {
      const std::int64_t view[] = {
          dim(bias, 0), dim(bias, 1), dim(bias, 2), dim(bias, 3), 0, 2, 1, 3};
      mask =
          heads_of(bias, view_of(bias, Numbers(view, 8)), {batch, length, heads, capacity}, true);
      require(mask.element == Element::kFloat32, "a bias is float32");
    }
    const Attention call{
        floats_of(query, {batch, length, heads, width}),
        heads_of(keys, key, {batch, capacity, key_heads, width}),
        heads_of(values, view_of(values, value_view), {batch, capacity, key_heads, value_width}),
        mask,
        floats_of(*y, {batch, length, heads, value_width}),
        batch,
        length,
        heads,
        key_heads,
        width,
        value_width,
        clamped.data(),
        std::min(window, 2 * kLongest),
        scale,
        leaks};
    if (y->element_count() > 0) kernels.attend(call, threads);
  });
}

ffi::Error append(ffi::ThreadPool pool, Size set, Buffer old, Buffer tokens, Buffer spans,
                  Output y) {
  return guarded(pool, set, [&](const Kernels& kernels, const Threads& threads) {
    const Size batch = dim(tokens, 0), length = dim(tokens, 1), capacity = dim(old, 2);
    const Size heads = dim(tokens, 2), width = dim(tokens, 3);
    const ffi::DataType dtype = old.element_type();
    const auto bytes = Size(ffi::ByteWidth(dtype));
    require(bytes == 2 || bytes == 4, "a cache holds 16 or 32 bits");
    require(y->untyped_data() == old.untyped_data(), "a cache is updated in place");
    const Append call{data_of(tokens, dtype, {batch, length, heads, width}),
                      data_of(*y, dtype, {batch * heads, width, capacity}),
                      batch,
                      length,
                      heads * width,
                      capacity,
                      bytes,
                      static_cast<const std::int32_t*>(data_of(spans, ffi::S32, {batch, 2}))};
    kernels.append(call, threads);
  });
}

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

auto bind() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<Size>("set").Arg<Buffer>(); }

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(maxjax_convolve, convolve,
                              bind()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .RemainingArgs()
                                  .Ret<Buffer>()
                                  .Attr<Numbers>("geometry")
                                  .Attr<Numbers>("actions")
                                  .Attr<bool>("by_squares"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(maxjax_multiply_quantized, multiply_quantized,
                              bind()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .RemainingArgs()
                                  .Ret<Buffer>()
                                  .Attr<Size>("encoding")
                                  .Attr<Numbers>("actions"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(maxjax_attend, attend,
                              bind()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Ret<Buffer>()
                                  .Attr<Numbers>("key_view")
                                  .Attr<Numbers>("value_view")
                                  .Attr<Size>("window")
                                  .Attr<float>("scale")
                                  .Attr<bool>("leaks"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(maxjax_append, append,
                              bind().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    maxjax_normalize, normalize,
    bind().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>().Attr<float>("epsilon"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(maxjax_max_pool, max_pool,
                              bind().Arg<Buffer>().Ret<Buffer>().Attr<Numbers>("geometry"));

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
