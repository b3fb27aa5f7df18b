// What c10 needs of a device type, for CUDA without a driver. The memory is the host's; timeline.py keeps the order.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>
#include <mutex>
#include <unordered_set>

namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;
using Clock = std::chrono::steady_clock;

constexpr auto kCuda = c10::DeviceType::CUDA;
constexpr int kGpus = 8;

// The methods of `Timeline`, in the order of `Callbacks` in driver.py.
struct Callbacks {
  void (*record_event)(void* event, int device, int64_t stream);
  void (*wait_event)(void* event, int device, int64_t stream);
  void (*synchronize_event)(void* event);
  void (*synchronize_stream)(int device, int64_t stream);
  void (*synchronize_device)(int device);
} timeline;

thread_local DeviceIndex current_gpu = 0;
thread_local c10::StreamId current_streams[kGpus] = {};
std::atomic<c10::StreamId> streams_made{0};

DeviceIndex resolved(DeviceIndex index) { return index < 0 ? current_gpu : index; }
Stream stream_of(Device device, c10::StreamId id) { return Stream(Stream::UNSAFE, {kCuda, resolved(device.index())}, id); }

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kCuda; }
  DeviceIndex deviceCount() const noexcept override { return kGpus; }
  Device getDevice() const override { return {kCuda, current_gpu}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_gpu = resolved(device.index()); }
  Device exchangeDevice(Device device) const override {
    return {kCuda, std::exchange(current_gpu, resolved(device.index()))};
  }

  Stream getStream(Device device) const override { return stream_of(device, current_streams[resolved(device.index())]); }
  Stream getDefaultStream(Device device) const override { return stream_of(device, 0); }
  Stream getNewStream(Device device, int) const override { return stream_of(device, ++streams_made); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream stream) const override {
    return stream_of(stream.device(), std::exchange(current_streams[stream.device_index()], stream.id()));
  }

  // An event is the time of its last recording. It is never freed, so that its address names it.
  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    *event = new Clock::time_point(Clock::now());
    timeline.record_event(*event, stream.device_index(), stream.id());
  }
  void block(void* event, const Stream& stream) const override {
    if (event) timeline.wait_event(event, stream.device_index(), stream.id());
  }
  bool queryEvent(void*) const override { return true; }  // which orders nothing
  double elapsedTime(void* start, void* stop, DeviceIndex) const override {
    const auto elapsed = *static_cast<Clock::time_point*>(stop) - *static_cast<Clock::time_point*>(start);
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
  void synchronizeEvent(void* event) const override {
    if (event) timeline.synchronize_event(event);
  }
  void synchronizeStream(const Stream& stream) const override {
    timeline.synchronize_stream(stream.device_index(), stream.id());
  }
  void synchronizeDevice(DeviceIndex index) const override { timeline.synchronize_device(resolved(index)); }
};

struct PinnedAllocator : c10::Allocator {
  static inline std::mutex mutex;
  static inline std::unordered_set<const void*> blocks;

  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::GetDefaultCPUAllocator()->raw_allocate(bytes);
    std::lock_guard lock(mutex);
    blocks.insert(data);
    return {data, data, release, c10::DeviceType::CPU};
  }
  static void release(void* data) {
    std::lock_guard lock(mutex);
    blocks.erase(data);
    c10::GetDefaultCPUAllocator()->raw_deallocate(data);
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
};

struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex index) const override { return index == current_gpu; }
  DeviceIndex deviceCount() const override { return kGpus; }
  DeviceIndex getCurrentDevice() const override { return current_gpu; }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new PinnedAllocator;
    return allocator;
  }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard lock(PinnedAllocator::mutex);
    return PinnedAllocator::blocks.count(data);
  }
};

}  // namespace

extern "C" {

// For the rest of the process.
void install(const Callbacks* callbacks) {
  timeline = *callbacks;
  c10::impl::DeviceGuardImplRegistrar(kCuda, new Guard);
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;  // torch has no way to replace them
}

// These say that a storage, or a tensor and its storage, are on that GPU, or for -1 on the CPU. No byte moves.
void relabel_storage(c10::StorageImpl* storage, int gpu) {
  storage->_mutable_data_ptr_no_checks().unsafe_set_device(gpu < 0 ? Device(c10::DeviceType::CPU) : Device(kCuda, gpu));
}

void relabel_tensor(c10::TensorImpl* tensor, int gpu) {
  const c10::Storage storage = tensor->unsafe_storage();
  relabel_storage(storage.unsafeGetStorageImpl(), gpu);
  tensor->set_storage_keep_dtype(storage);  // which takes the storage's device
  tensor->_change_backend_component_keys(storage.device());
}

void mark_as_number(c10::TensorImpl* tensor) { tensor->set_wrapped_number(true); }

int get_device() { return current_gpu; }
void set_device(int index) { current_gpu = resolved(index); }
int64_t get_stream(int index) { return current_streams[resolved(index)]; }
void set_stream(int index, int64_t stream) { current_streams[index] = stream; }
}
