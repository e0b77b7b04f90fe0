// Offers each kernel to XLA's foreign function interface.
//
// A kernel is a class with `Sizes`, a struct of integers, and `Arrays`, a struct of pointers: the operands, then the
// results. Python gives both in that order. An empty array stands for one that is absent, and the last result is the
// workspace, which the kernel's constructor divides up.
#include "dense.h"
#include "lstm.h"
#include "winograd.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

template <typename Struct>
Struct struct_of(const void* fields) {
  Struct value;
  std::memcpy(static_cast<void*>(&value), fields, sizeof(Struct));
  return value;
}

template <typename Kernel>
Index workspace_bytes(const Index* sizes) {
  Workspace counter(nullptr);
  Kernel kernel(struct_of<typename Kernel::Sizes>(sizes), counter);
  return counter.bytes();
}

template <typename Kernel>
ffi::Error run(ffi::ThreadPool pool, Index threads, ffi::Span<const Index> sizes, ffi::RemainingArgs operands,
               ffi::RemainingRets results) {
  constexpr size_t kArrays = sizeof(typename Kernel::Arrays) / sizeof(void*);
  if (sizes.size() * sizeof(Index) != sizeof(typename Kernel::Sizes) ||
      operands.size() + results.size() != kArrays + 1) {
    return ffi::Error::InvalidArgument("An ipujax kernel was given the wrong number of sizes or arrays.");
  }
  void* pointers[kArrays + 1];
  for (size_t i = 0; i <= kArrays; i++) {
    ffi::AnyBuffer buffer =
        i < operands.size() ? *operands.get<ffi::AnyBuffer>(i) : **results.get<ffi::AnyBuffer>(i - operands.size());
    pointers[i] = buffer.element_count() ? buffer.untyped_data() : nullptr;
  }
  Workspace workspace(pointers[kArrays]);
  Kernel kernel(struct_of<typename Kernel::Sizes>(sizes.begin()), workspace);
  Team team{std::clamp<Index>(pool.num_threads(), 1, threads), [&](auto helper) { pool.Schedule(std::move(helper)); }};
  kernel.run(team, struct_of<typename Kernel::Arrays>(pointers));
  return ffi::Error::Success();
}

inline auto binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attr<Index>("threads")
      .Attr<ffi::Span<const Index>>("sizes")
      .RemainingArgs()
      .RemainingRets();
}

#define EXPORT_KERNEL(name, Kernel)                            \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(name, run<Kernel>, binding()); \
  extern "C" Index name##_workspace(const Index* sizes) { return workspace_bytes<Kernel>(sizes); }

EXPORT_KERNEL(lstm_forward, LstmForward)
EXPORT_KERNEL(lstm_rebuild, LstmRebuild)
EXPORT_KERNEL(lstm_backward, LstmBackward)
EXPORT_KERNEL(convolution, Convolution)
EXPORT_KERNEL(kernel_gradient, KernelGradient)
EXPORT_KERNEL(winograd_convolution, WinogradConvolution)
EXPORT_KERNEL(winograd_kernel_gradient, WinogradKernelGradient)
EXPORT_KERNEL(dense_product, DenseProduct)
EXPORT_KERNEL(dense_gradient, DenseGradient)
