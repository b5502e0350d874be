// A torch device (PrivateUse1) whose memory is host memory and whose kernels are the CPU's.
// Like an accelerator it refuses operands from other devices. It reports whatever would make the host wait.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>
#include <mutex>
#include <unordered_set>

using namespace at;
using std::optional;

namespace {

constexpr auto kSimulated = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kSimulatedKeys(c10::DispatchKey::PrivateUse1), kCpuKeys(c10::DispatchKey::CPU);
thread_local DeviceIndex current_index = 0;
void (*on_wait)(const char*) = nullptr;

Device current() { return Device(kSimulated, current_index); }
bool is_simulated(const Tensor& x) { return x.defined() && x.device().type() == kSimulated; }
void report(const char* what) {
  if (on_wait) on_wait(what);
}

// Memory

std::atomic<int64_t> live_bytes{0}, peak_bytes{0};

struct DeviceAllocator : c10::Allocator {
  // A header of this size holds the length, and keeps the data aligned as an accelerator does.
  static constexpr size_t kHeader = 512;

  static void release(void* header) {
    if (header) live_bytes -= *static_cast<size_t*>(header);
    free(header);
  }
  DataPtr allocate(size_t bytes) override {
    if (!bytes) return {nullptr, nullptr, release, current()};
    auto* header = static_cast<char*>(aligned_alloc(kHeader, (bytes / kHeader + 2) * kHeader));
    *reinterpret_cast<size_t*>(header) = bytes;
    peak_bytes = std::max<int64_t>(peak_bytes, live_bytes += bytes);
    // NaN or -1, so that reading memory that was never written shows.
    memset(header + kHeader, 0xFF, bytes);
    return {header + kHeader, header, release, current()};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} device_allocator;

std::mutex pinned_lock;
std::unordered_set<const void*> pinned;

bool is_pinned(const void* data) {
  std::lock_guard guard(pinned_lock);
  return pinned.count(data);
}

struct PinnedAllocator : c10::Allocator {
  static void release(void* data) {
    std::lock_guard guard(pinned_lock);
    pinned.erase(data);
    free(data);
  }
  DataPtr allocate(size_t bytes) override {
    void* data = malloc(bytes + 1);
    std::lock_guard guard(pinned_lock);
    pinned.insert(data);
    return {data, data, release, Device(kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} pinned_allocator;

void resize_storage(const c10::Storage& storage, size_t bytes) {
  c10::DeviceGuard guard(storage.device());
  auto fresh = device_allocator.allocate(bytes);
  if (bytes && storage.data()) memcpy(fresh.get(), storage.data(), std::min(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

// Devices, streams and generators. Work is done when it is issued, so one stream is enough.

struct Guard : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kSimulated; }
  DeviceIndex deviceCount() const noexcept override { return 8; }
  Device getDevice() const override { return current(); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  Device exchangeDevice(Device device) const override {
    auto previous = current();
    setDevice(device);
    return previous;
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override { report("synchronize"); }
  void synchronizeEvent(void*) const override { report("synchronize"); }
  void synchronizeDevice(const DeviceIndex) const override { report("synchronize"); }
};

struct DeviceGenerator : c10::GeneratorImpl {
  Generator host = at::detail::createCPUGenerator(c10::default_rng_seed_val);

  explicit DeviceGenerator(DeviceIndex index) : GeneratorImpl(Device(kSimulated, index), kSimulatedKeys) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return host.unsafeGetGeneratorImpl()->get_state(); }
  DeviceGenerator* clone_impl() const override {
    auto* copy = new DeviceGenerator(device().index());
    copy->host = host.clone();
    return copy;
  }
};
DeviceGenerator* default_generator = nullptr;

struct Hooks : PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Generator getNewGenerator(DeviceIndex index) const override { return make_generator<DeviceGenerator>(index); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

// The operators that every device must bring

// The same memory as a CPU tensor.
Tensor host_view(const Tensor& x) {
  if (!is_simulated(x)) return x;
  TORCH_CHECK(x.numel() == 0 || x.storage().data(), "The tensor's storage has been freed.");
  auto release = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  DataPtr data(x.storage().mutable_data(), new c10::Storage(x.storage()), release, Device(kCPU));
  c10::Storage storage({}, x.storage().nbytes(), std::move(data), c10::GetCPUAllocator(), /*resizable=*/true);
  auto view = at::detail::make_tensor<TensorImpl>(std::move(storage), kCpuKeys, x.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(x.sizes(), x.strides(), x.storage_offset());
  return view;
}

Tensor allocate(IntArrayRef size, optional<ScalarType> dtype, optional<Layout>, optional<Device> device,
                optional<bool>, optional<MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &device_allocator, kSimulatedKeys, c10::dtype_or_default(dtype), format);
}

Tensor allocate_strided(IntArrayRef size, IntArrayRef stride, optional<ScalarType> dtype, optional<Layout>,
                        optional<Device> device, optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, kSimulatedKeys,
                                           c10::dtype_or_default(dtype));
}

void restride(const Tensor& x, IntArrayRef size, IntArrayRef stride) {
  x.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride);
  auto bytes = at::detail::computeStorageNbytes(size, stride, x.itemsize(), x.storage_offset());
  if (bytes > x.storage().nbytes()) resize_storage(x.storage(), bytes);
}

const Tensor& resize(const Tensor& x, IntArrayRef size, optional<MemoryFormat>) {
  if (x.sizes() != size) {
    x.unsafeGetTensorImpl()->set_sizes_contiguous(size);
    restride(x, x.sizes().vec(), x.strides().vec());
  }
  return x;
}

Tensor& set_view(Tensor& x, Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  auto* impl = x.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  impl->set_storage_offset(offset);
  stride.empty() ? impl->set_sizes_contiguous(size) : impl->set_sizes_and_strides(size, stride);
  return x;
}

Tensor& set_storage(Tensor& x, Storage storage) {
  return set_view(x, storage, 0, {int64_t(storage.nbytes() / x.itemsize())}, {});
}

Tensor copy_between(const Tensor& from, const Tensor& to, bool non_blocking) {
  TORCH_CHECK(!is_simulated(from) || !is_simulated(to) || from.device() == to.device(), "A copy from ", from.device(),
              " to ", to.device(), " crosses ranks.");
  if (to.numel() && !is_simulated(to)) {
    if (!non_blocking || !is_pinned(to.storage().data())) report("copy to host");
  } else if (to.numel() && !is_simulated(from)) {
    if (!non_blocking) report("blocking upload");
    else if (!is_pinned(from.storage().data())) report("pageable upload");
  }
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  host_view(to).copy_(host_view(from));
  return to;
}

// Every other operator runs on the CPU, on views of the device's memory.

// These return a value to the host, or a tensor whose shape depends on values.
bool reads_values(const std::string& name) {
  for (auto* reader : {"_local_scalar_dense", "nonzero", "equal", "masked_select", "repeat_interleave", "bincount"})
    if (name == std::string("aten::") + reader) return true;
  return name.find("unique") != std::string::npos;
}

template <class Convert>
void convert_tensors(IValue& value, Convert convert) {
  if (value.isTensor()) {
    value = convert(value.toTensor());
  } else if (value.isTensorList()) {
    c10::List<Tensor> list;
    for (const Tensor& x : value.toTensorVector()) list.push_back(convert(x));
    value = list;
  } else if (value.isOptionalTensorList()) {
    c10::List<optional<Tensor>> list;
    for (auto& x : value.toOptionalTensorVector()) list.push_back(x ? optional<Tensor>(convert(*x)) : x);
    value = list;
  }
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  const auto& arguments = op.schema().arguments();
  const size_t base = stack->size() - arguments.size();
  const bool is_indexing = name == "aten::index" || name.find("index_put") != std::string::npos;
  bool waits = reads_values(name);
  optional<Device> device;
  std::vector<std::pair<Tensor, Tensor>> written;
  at::AutoDispatchBelowADInplaceOrView below_autograd;

  for (size_t i = 0; i < arguments.size(); i++) {
    auto& value = (*stack)[base + i];
    const bool is_written = arguments[i].alias_info() && arguments[i].alias_info()->isWrite();
    const bool is_index = is_indexing && arguments[i].name() == "indices";
    convert_tensors(value, [&](const Tensor& x) {
      if (!x.defined()) return x;
      waits |= is_index && x.scalar_type() == kBool;
      if (!is_simulated(x)) {
        TORCH_CHECK(is_index || (x.dim() == 0 && !is_written), "Expected all tensors to be on the same device, but `",
                    arguments[i].name(), "` of ", name, " is on ", x.device());
        if (is_index) report("blocking upload");
        return x;
      }
      TORCH_CHECK(!device || *device == x.device(), "Expected all tensors to be on the same device, but ", name,
                  " has ", *device, " and ", x.device());
      device = x.device();
      auto view = host_view(x);
      if (is_written) written.emplace_back(x, view);
      return view;
    });
    if (value.isDevice() && value.toDevice().type() == kSimulated) {
      device = value.toDevice();
      value = Device(kCPU);
    } else if (arguments[i].name() == "generator") {
      TORCH_CHECK(value.isNone() || value.toGenerator().device().type() == kSimulated,
                  "Expected a device generator for ", name, " but found 'cpu'");
      auto* generator = value.isNone() ? default_generator : value.toGenerator().get<DeviceGenerator>();
      value = generator->host;
    }
  }
  if (waits) report(name.c_str());
  op.redispatchBoxed(kCpuKeys, stack);

  // An operator may have resized what it wrote to.
  for (auto& [x, view] : written) {
    if (view.storage().data() == x.storage().data() && view.sizes() == x.sizes()) continue;
    restride(x, view.sizes(), view.strides());
    if (view.storage().data() != x.storage().data()) host_view(x).copy_(view);
  }
  for (size_t i = base; i < stack->size(); i++) {
    convert_tensors((*stack)[i], [&](const Tensor& result) {
      for (auto& [x, view] : written)
        if (view.is_same(result)) return x;
      if (!result.defined()) return result;
      auto where = device.value_or(current());
      auto moved = result.is_non_overlapping_and_dense()
                       ? allocate_strided(result.sizes(), result.strides(), result.scalar_type(), {}, where, {})
                       : allocate(result.sizes(), result.scalar_type(), {}, where, {}, {});
      host_view(moved).copy_(result);
      return moved;
    });
  }
}

}  // namespace

REGISTER_ALLOCATOR(kSimulated, &device_allocator)
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY(simulated, m) { m.def("host_view(Tensor x) -> Tensor", host_view); }
TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>()); }
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", allocate);
  m.impl("empty_strided", allocate_strided);
  m.impl("resize_", resize);
  m.impl("_copy_from", copy_between);
  m.impl("set_.source_Storage_storage_offset", set_view);
  m.impl("set_.source_Storage", set_storage);
  m.impl("as_strided", native::as_strided_tensorimpl);
  m.impl("view", native::view);
  m.impl("_reshape_alias", native::_reshape_alias);
  m.impl("unfold", native::unfold);
  m.impl("view_as_real", native::view_as_real);
  m.impl("view_as_complex", native::view_as_complex);
  m.impl("record_stream", [](Tensor&, Stream) {});
}

// For ctypes
extern "C" {
void register_hooks() { RegisterPrivateUse1HooksInterface(new Hooks); }
void set_default_generator(void* generator) { default_generator = static_cast<DeviceGenerator*>(generator); }
void report_waits_to(void (*callback)(const char*)) { on_wait = callback; }
void set_device(int index) { current_index = index; }
int get_device() { return current_index; }
int64_t allocated() { return live_bytes; }
int64_t peak() { return peak_bytes; }
void reset_peak() { peak_bytes = int64_t(live_bytes); }
}
