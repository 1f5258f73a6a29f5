// A `cuda` device for torch's CPU wheel. Its tensors lie in host memory and run the CPU's kernels, but the
// dispatcher and autograd treat them as a GPU's: a backward gets the device's own thread.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>

using namespace c10;
using at::Tensor;

namespace {

const Device kGpu(kCUDA, 0);
std::atomic<int64_t> allocated{0}, most_allocated{0}, host_reads{0};

at::Generator& device_generator() {
  static at::Generator generator = at::detail::createCPUGenerator();
  return generator;
}

struct CountingAllocator final : Allocator {
  struct Block {
    DataPtr memory;
    size_t bytes;
    ~Block() { allocated -= bytes; }
  };
  DataPtr allocate(size_t bytes) override {
    auto* block = new Block{GetCPUAllocator()->allocate(bytes), bytes};
    most_allocated = std::max<int64_t>(most_allocated, allocated += bytes);
    return {block->memory.get(), block, [](void* each) { delete static_cast<Block*>(each); }, kGpu};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} device_allocator;

// Kernels have finished when they return, so there is never anything to wait for.
struct OneDeviceGuard final : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return kGpu; }
  Device exchangeDevice(Device) const override { return kGpu; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, kGpu); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(kGpu); }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(DeviceIndex) const override {}
};

Tensor laid_out_like(const Tensor& model, Storage storage, DispatchKey key) {
  Tensor made = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), model.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  made._set_conj(model.is_conj());
  made._set_neg(model.is_neg());
  return made;
}

// The same memory, as the CPU's. Asking for it as mutable would end a lazy clone's sharing.
Tensor host_alias(const Tensor& tensor, bool is_written) {
  const Storage& own = tensor.storage();
  DataPtr memory(is_written ? own.mutable_data() : const_cast<void*>(own.data()), Device(kCPU));
  Storage alias(Storage::use_byte_size_t(), own.nbytes(), std::move(memory), GetCPUAllocator(), true);
  return laid_out_like(tensor, std::move(alias), DispatchKey::CPU);
}

DataPtr copied_to_device(const Storage& storage) {
  DataPtr memory = device_allocator.allocate(storage.nbytes());
  if (storage.nbytes()) std::memcpy(memory.get(), storage.data(), storage.nbytes());
  return memory;
}

Tensor on_device(const Tensor& tensor) {
  if (!tensor.defined() || tensor.is_cuda()) return tensor;
  TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == kStrided, "The imitation has no sparse tensors");
  const Storage& host = tensor.storage();
  Storage own(Storage::use_byte_size_t(), host.nbytes(), copied_to_device(host), &device_allocator, true);
  return laid_out_like(tensor, std::move(own), DispatchKey::CUDA);
}

// A kernel may have resized the alias of a tensor that it writes.
void follow_resizing(const Tensor& tensor, const Tensor& alias) {
  if (alias.storage().data() != tensor.storage().data()) {
    tensor.storage().set_data_ptr_noswap(copied_to_device(alias.storage()));
    tensor.storage().set_nbytes(alias.storage().nbytes());
  }
  if (alias.sizes() != tensor.sizes() || alias.strides() != tensor.strides())
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
}

template <typename Change>
void change_tensors(IValue& value, Change change) {
  if (value.isTensor()) {
    value = change(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto items = value.toList().copy();
    for (size_t place = 0; place < items.size(); ++place)
      if (items.get(place).isTensor()) items.set(place, change(items.get(place).toTensor()));
    value = items;
  }
}

bool reads_on_host(const std::string& name, ArrayRef<IValue> arguments) {
  if (name == "aten::copy_") return arguments[0].toTensor().is_cpu();
  return name == "aten::_local_scalar_dense" || name == "aten::equal" || name == "aten::nonzero";
}

void run_cpu_kernel(const OperatorHandle& op, torch::jit::Stack* stack) {
  const DispatchKeySet above_kernels({DispatchKey::PythonDispatcher, DispatchKey::PreDispatch,
      DispatchKey::Functionalize, DispatchKey::Tracer, DispatchKey::FuncTorchDynamicLayerFrontMode,
      DispatchKey::FuncTorchDynamicLayerBackMode, DispatchKey::FuncTorchVmapMode, DispatchKey::VmapMode});
  impl::ExcludeDispatchKeyGuard plain(
      above_kernels | autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset | python_ks);
  if (!op.hasTag(at::Tag::nondeterministic_seeded)) return op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  // Not every kernel takes a generator, so the CPU's stands in for the device's.
  at::Generator host = at::detail::getDefaultCPUGenerator();
  Tensor before = host.get_state();
  host.set_state(device_generator().get_state());
  auto restore = make_scope_exit([&] {
    device_generator().set_state(host.get_state());
    host.set_state(before);
  });
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

void device_kernel(const OperatorHandle& op, torch::jit::Stack* stack) {
  const FunctionSchema& schema = op.schema();
  const size_t first = stack->size() - schema.arguments().size();
  const std::vector<IValue> given(stack->begin() + first, stack->end());
  const bool mixes_devices = schema.name() == "aten::copy_" || schema.name().find("ctc_loss") != std::string::npos;
  host_reads += reads_on_host(schema.name(), given);

  std::vector<std::pair<Tensor, Tensor>> written;
  for (size_t place = 0; place < given.size(); ++place) {
    IValue& value = (*stack)[first + place];
    const AliasInfo* alias = schema.arguments()[place].alias_info();
    const bool is_written = alias && (alias->isWrite() || !alias->containedTypes().empty());
    const bool may_be_on_host = mixes_devices || value.isOptionalTensorList();  // as indices may
    if (value.isDevice()) value = Device(kCPU);
    if (value.isGenerator()) {
      TORCH_CHECK(value.toGenerator() == device_generator(), "Expected a 'cuda' device type for generator");
      value = IValue();
    }
    change_tensors(value, [&](const Tensor& tensor) {
      if (!tensor.defined()) return tensor;
      if (tensor.is_cpu()) {
        TORCH_CHECK(may_be_on_host || !(tensor.dim() || is_written), "Expected all tensors to be on the same device, ",
            "but found at least two devices, cuda:0 and cpu! (", schema.name(), ")");
        return tensor;
      }
      Tensor host = host_alias(tensor, is_written);
      if (is_written) written.emplace_back(tensor, host);
      return host;
    });
  }
  run_cpu_kernel(op, stack);

  for (const auto& [tensor, alias] : written) follow_resizing(tensor, alias);
  for (size_t place = 0; place < schema.returns().size(); ++place) {
    IValue& result = (*stack)[first + place];
    const AliasInfo* alias = schema.returns()[place].alias_info();
    if (!alias) change_tensors(result, on_device);
    for (size_t source = 0; alias && source < given.size(); ++source) {
      const AliasInfo* other = schema.arguments()[source].alias_info();
      if (!other || other->beforeSets() != alias->beforeSets()) continue;
      const Tensor& base = given[source].toTensor();
      result = alias->isWrite() ? base : laid_out_like(result.toTensor(), base.storage(), DispatchKey::CUDA);
    }
  }
}

// These keep the storage that they are given, so a host alias will not do.
Tensor& set_strided(Tensor& self, Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  TensorImpl* impl = self.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  strides.size() == sizes.size() ? impl->set_sizes_and_strides(sizes, strides) : impl->set_sizes_contiguous(sizes);
  impl->set_storage_offset(offset);
  return self;
}
Tensor& set_flat(Tensor& self, Storage storage) {
  return set_strided(self, storage, 0, {static_cast<int64_t>(storage.nbytes() / self.itemsize())}, {1});
}
Tensor& set_like(Tensor& self, const Tensor& other) {
  return set_strided(self, other.storage(), other.storage_offset(), other.sizes().vec(), other.strides().vec());
}

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, OneDeviceGuard);

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return 1; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Device getDeviceFromPtr(void*) const override { return kGpu; }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return device_generator(); }
  Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

// Call it once torch is imported, since it gives each op that the CPU has a kernel.
extern "C" void register_kernels() {
  SetAllocator(kCUDA, &device_allocator);
  auto* kernels = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  kernels->impl("set_.source_Storage_storage_offset", &set_strided);
  kernels->impl("set_.source_Storage", &set_flat);
  kernels->impl("set_.source_Tensor", &set_like);
  for (const OperatorName& name : Dispatcher::singleton().getAllOpNames()) {
    const OperatorHandle op = *Dispatcher::singleton().findOp(name);
    const bool is_lacking = name.getNamespace() == "aten" && op.hasSchema() && !op.hasKernelForDispatchKey(DispatchKey::CUDA);
    if (is_lacking && (op.hasKernelForDispatchKey(DispatchKey::CPU) || name.name == "aten::copy_"))
      kernels->impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&device_kernel>());
  }
}

TORCH_LIBRARY(imitation, library) {
  library.def("generator() -> Generator?", [] { return device_generator(); });
  library.def("allocated", [] { return allocated.load(); });
  library.def("most_allocated", [] { return most_allocated.load(); });
  library.def("reset_most_allocated", [] { most_allocated = allocated.load(); });
  library.def("host_reads", [] { return host_reads.load(); });
}
