// The kernels, as XLA calls them. Python has checked every shape and type. An operand that is left out has no elements.
#include "attention.h"
#include "cache_write.h"
#include "matmul.h"
#include "xla/ffi/api/ffi.h"

#pragma GCC visibility push(default)

namespace specjax {
namespace {

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<Buffer>;

template <class T = void>
T* data(Buffer buffer) {
  return buffer.element_count() ? static_cast<T*>(buffer.untyped_data()) : nullptr;
}

int64_t size(Buffer buffer, int axis) {
  auto sizes = buffer.dimensions();
  return sizes[axis < 0 ? sizes.size() + axis : axis];
}

Elements elements(Buffer buffer) {
  switch (buffer.element_type()) {
    case ffi::DataType::F32:
      return {data(buffer), Type::FLOAT32};
    case ffi::DataType::BF16:
      return {data(buffer), Type::BFLOAT16};
    case ffi::DataType::F16:
      return {data(buffer), Type::FLOAT16};
    default:
      return {data(buffer), Type::INT8};
  }
}

template <class Kernel>
ffi::Error checked(const Kernel& kernel) {
  try {
    kernel();
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "Out of memory in a CPU kernel");
  }
  return ffi::Error::Success();
}

// Both matmuls start with the same operands.
Matmul bare_matmul(const ffi::RemainingArgs& operands, Buffer out, int32_t scheme, bool in_integers) {
  Buffer x = *operands.get<Buffer>(0);
  Buffer weights = *operands.get<Buffer>(1);
  Buffer scales = *operands.get<Buffer>(2);
  Matmul op{};
  op.x = elements(x);
  op.tokens = size(x, -2);
  op.matrix.scheme = Scheme(scheme);
  op.matrix.weights = elements(weights);
  op.matrix.rows = size(weights, 0);
  op.matrix.inputs = size(x, -1);
  op.matrix.row_bytes = weights.size_bytes() / op.matrix.rows;
  op.matrix.groups = size(scales, 0);
  op.matrix.scales = data(scales);
  op.matrix.zeros = data(*operands.get<Buffer>(3));
  op.matrix.global_scales = data<float>(*operands.get<Buffer>(4));
  op.outputs = size(out, -1);
  op.in_integers = in_integers;
  op.out = elements(out);
  return op;
}

ffi::Error run_matmul(ffi::RemainingArgs operands, Result out, int32_t scheme, bool in_integers, float eps,
                      bool zero_centered, int32_t gate) {
  Matmul op = bare_matmul(operands, *out, scheme, in_integers);
  Buffer bias = *operands.get<Buffer>(6);
  op.norm = {elements(*operands.get<Buffer>(5)), eps, zero_centered};
  op.bias = elements(bias);
  op.bias_stride = bias.dimensions().size() == 2 ? size(bias, 1) : 0;
  op.gate = Gate(gate);
  op.residual = elements(*operands.get<Buffer>(7));
  return checked([&] { matmul(op); });
}

ffi::Error run_grouped_matmul(ffi::RemainingArgs operands, Result out, int32_t scheme, bool in_integers) {
  const Matmul whole = bare_matmul(operands, *out, scheme, in_integers);
  const int32_t* experts = data<int32_t>(*operands.get<Buffer>(5));
  const int32_t* filled = data<int32_t>(*operands.get<Buffer>(6));
  std::memset(out->untyped_data(), 0, out->size_bytes());
  return checked([&] {
    for (int64_t tile = 0; tile < size(*out, 0); tile++) {
      Matmul op = whole;
      op.x = whole.x.from(tile * whole.tokens * whole.matrix.inputs);
      op.out = whole.out.from(tile * whole.tokens * whole.outputs);
      op.tokens = filled[tile];
      op.first_row = experts[tile] * whole.outputs;
      matmul(op);
    }
  });
}

// The keys and values of the pool's earlier layers.
int64_t vectors_before(Buffer layer, Buffer pages) {
  int64_t index = std::clamp<int64_t>(*data<int32_t>(layer), 0, size(pages, 0) - 1);
  return index * size(pages, 1) * 2 * size(pages, 3) * size(pages, 4);
}

// The pool is the same buffer as the second result.
ffi::Error run_cache_write(Buffer, Buffer fused, Buffer cos, Buffer sin, Buffer query_norm, Buffer key_norm,
                           Buffer layer, Buffer addresses, Result queries, Result pages, float query_eps,
                           bool query_zero_centered, float key_eps, bool key_zero_centered) {
  CacheWrite op{};
  op.fused = elements(fused);
  op.tokens = addresses.element_count();
  op.heads = size(*queries, 2);
  op.kv_heads = size(*pages, 3);
  op.dim = size(fused, 3);
  op.cos = data<float>(cos);
  op.sin = data<float>(sin);
  op.half = size(cos, -1);
  op.query_norm = {elements(query_norm), query_eps, query_zero_centered};
  op.key_norm = {elements(key_norm), key_eps, key_zero_centered};
  op.addresses = data<int32_t>(addresses);
  op.pages = elements(*pages).from(vectors_before(layer, *pages) * op.dim);
  op.num_pages = size(*pages, 1);
  op.page_size = size(*pages, 4);
  op.queries = elements(*queries);
  return checked([&] { write_cache(op); });
}

ffi::Error run_attention(Buffer queries, Buffer pages, Buffer scales, Buffer layer, Buffer table, Buffer prefix,
                         Buffer extent, Buffer mask, Buffer sink_logits, Buffer distance_bias, Result out, float scale,
                         bool is_float8) {
  Attention op{};
  op.queries = elements(queries);
  op.batch = size(queries, 0);
  op.count = size(queries, 1);
  op.heads = size(queries, 2);
  op.dim = size(queries, 3);
  op.pages = elements(pages).from(vectors_before(layer, pages) * op.dim);
  if (is_float8) op.pages.type = Type::FLOAT8;
  if (data(scales)) op.scales = elements(scales).from(vectors_before(layer, pages));
  op.num_pages = size(pages, 1);
  op.kv_heads = size(pages, 3);
  op.page_size = size(pages, 4);
  op.table = data<int32_t>(table);
  op.columns = size(table, 1);
  op.prefix = data<int32_t>(prefix);
  op.extent = data<int32_t>(extent);
  op.mask = data<uint32_t>(mask);
  op.words = size(mask, 2);
  op.scale = scale;
  op.sink_logits = elements(sink_logits);
  op.distance_bias = elements(distance_bias);
  op.distances = size(distance_bias, -1);
  op.out = elements(*out);
  return checked([&] { attend(op); });
}

auto bind_matmul() {
  return ffi::Ffi::Bind().RemainingArgs().Ret<Buffer>().Attr<int32_t>("scheme").Attr<bool>("in_integers");
}

auto bind_cache_write() {
  return ffi::Ffi::Bind()
      .Arg<Buffer>()  // pages
      .Arg<Buffer>()  // fused
      .Arg<Buffer>()  // cos
      .Arg<Buffer>()  // sin
      .Arg<Buffer>()  // query_norm
      .Arg<Buffer>()  // key_norm
      .Arg<Buffer>()  // layer
      .Arg<Buffer>()  // addresses
      .Ret<Buffer>()
      .Ret<Buffer>()
      .Attr<float>("query_eps")
      .Attr<bool>("query_zero_centered")
      .Attr<float>("key_eps")
      .Attr<bool>("key_zero_centered");
}

auto bind_attention() {
  return ffi::Ffi::Bind()
      .Arg<Buffer>()  // queries
      .Arg<Buffer>()  // pages
      .Arg<Buffer>()  // scales
      .Arg<Buffer>()  // layer
      .Arg<Buffer>()  // table
      .Arg<Buffer>()  // prefix
      .Arg<Buffer>()  // extent
      .Arg<Buffer>()  // mask
      .Arg<Buffer>()  // sink_logits
      .Arg<Buffer>()  // distance_bias
      .Ret<Buffer>()
      .Attr<float>("scale")
      .Attr<bool>("is_float8");
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_matmul, run_matmul,
                              bind_matmul().Attr<float>("eps").Attr<bool>("zero_centered").Attr<int32_t>("gate"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_grouped_matmul, run_grouped_matmul, bind_matmul());
XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_cache_write, run_cache_write, bind_cache_write());
XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_attention, run_attention, bind_attention());

extern "C" const char* specjax_instructions() { return INSTRUCTIONS BYTE_INSTRUCTIONS FLOAT_INSTRUCTIONS; }

extern "C" void specjax_set_threads(int count) { Threads::shared().set_count(count); }

}  // namespace specjax
