// Repeats what the Python kernel did for an earlier call with the same description, without entering Python.
//
// It lies on top of that kernel in the dispatcher. A call that it does not know goes to Python, which may describe
// its launches here before it returns. The results' shapes are then read from the stack. `replay.py` is the other half.

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/sum.h>
#include <c10/core/DeviceGuard.h>
#include <cuda.h>

#include <atomic>
#include <bit>
#include <cstring>

namespace {

using Words = std::vector<int64_t>;

constexpr int kVectorBytes = 16;

// An address, as an offset from a source. Those count through a call's results, its workspace and its arguments.
struct Patch {
  int64_t place, source, offset;
};

struct Launch {
  CUfunction function;
  unsigned programs, threads, shared_bytes, overlaps;
  Words words;                 // one for each parameter
  std::vector<Patch> patches;  // those of the maps come first
  std::vector<CUtensorMap> maps;
};

struct Result {
  Words sizes, strides;
  at::ScalarType type;
};

struct Route {
  int64_t number = -1;           // by which Python knows it
  std::vector<Launch> launches;  // none if PyTorch keeps the call
  std::vector<std::optional<Result>> results;
  int64_t workspace_bytes = 0;
  bool sums_bias = false;  // whether the last result is the first argument's sum for each channel
  int64_t calls = 0;       // since Python last collected them
};

struct Beneath {
  c10::SafeKernelFunction theirs;
  std::optional<c10::SafeKernelFunction> python;
};

struct State {
  decltype(&cuLaunchKernelEx) launch;
  decltype(&cuTensorMapReplaceAddress) replace_address;
  decltype(&cuCtxGetCurrent) get_context;
  std::vector<c10::RegistrationHandleRAII> registrations;
  std::atomic<bool> everywhere = false;  // under `enable`. Otherwise only the calls of converted models are wanted
  std::mutex mutex;  // over the rest
  std::unordered_map<c10::OperatorHandle, std::shared_ptr<Beneath>> beneath;
  std::unordered_map<std::string, std::shared_ptr<Route>> routes;
  std::deque<std::shared_ptr<Route>> counted;
};

State& state = *new State;  // never destroyed: other threads may still be calling at exit
thread_local Route* learning = nullptr;

void append(std::string& key, c10::IntArrayRef words) {
  key.append(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t));
}

int64_t address_of(const at::Tensor& tensor) {
  return tensor.defined() ? reinterpret_cast<intptr_t>(tensor.data_ptr()) : 0;
}

// False for a value that has no description, such as a symbolic size.
bool describe(std::string& key, const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    const int64_t misalignment = address_of(tensor) % kVectorBytes;
    append(key, {'t', tensor.dim(), int64_t(tensor.scalar_type()), tensor.get_device(), misalignment});
    append(key, tensor.sizes());
    append(key, tensor.strides());
  } else if (value.isList()) {
    append(key, {'l', int64_t(value.toListRef().size())});
    return std::ranges::all_of(value.toListRef(), [&](const auto& entry) { return describe(key, entry); });
  } else if (value.isInt() || value.isBool()) {
    append(key, {'i', value.isInt() ? value.toInt() : value.toBool()});
  } else if (value.isDouble()) {
    append(key, {'d', std::bit_cast<int64_t>(value.toDouble())});
  } else {
    append(key, {'n'});
    return value.isNone() || value.isTensor();
  }
  return true;
}

// All that `routes.route_for` tells apart. Empty if the call cannot be described.
std::string key_of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> args) {
  const at::Context& context = at::globalContext();
  const auto precision = context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV);
  std::string key;
  key.reserve(1024);
  append(key, {reinterpret_cast<intptr_t>(&op.schema()), context.userEnabledCuDNN(), int64_t(precision)});
  return std::ranges::all_of(args, [&](const auto& arg) { return describe(key, arg); }) ? key : std::string();
}

void check(CUresult reply) {
  TORCH_CHECK(reply == CUDA_SUCCESS, "convforge could not launch a kernel: CUDA driver error ", int(reply));
}

void start(const Launch& launch, c10::IntArrayRef addresses, CUstream stream) {
  Words words = launch.words;
  std::vector<CUtensorMap> maps = launch.maps;
  std::vector<void*> parameters(words.size());
  for (size_t i = 0; i < words.size(); ++i) parameters[i] = &words[i];
  for (const Patch& patch : launch.patches) words[patch.place] = addresses[patch.source] + patch.offset;
  for (size_t i = 0; i < maps.size(); ++i) {
    const int64_t place = launch.patches[i].place;
    check(state.replace_address(&maps[i], reinterpret_cast<void*>(words[place])));
    parameters[place] = &maps[i];
  }
  CUlaunchAttribute overlap{CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  overlap.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{launch.programs, 1, 1, launch.threads, 1, 1, launch.shared_bytes, stream, &overlap,
                              launch.overlaps};
  check(state.launch(&config, launch.function, parameters.data(), nullptr));
}

// False, with nothing done, where Python must step in: this thread has no context yet, or memory is short.
bool run(const Route& route, c10::ArrayRef<c10::IValue> args, std::vector<at::Tensor>& made) {
  const at::Device device = args[0].toTensor().device();
  const c10::DeviceGuard guard(device);
  CUcontext context = nullptr;
  if (state.get_context(&context) != CUDA_SUCCESS || context == nullptr) return false;
  try {
    const auto options = at::TensorOptions(device);
    for (const auto& each : route.results)
      made.push_back(each ? at::empty_strided(each->sizes, each->strides, options.dtype(each->type)) : at::Tensor());
    const int64_t bytes = route.workspace_bytes;
    made.push_back(bytes ? at::empty_strided({bytes}, {1}, options.dtype(at::kByte)) : at::Tensor());
  } catch (const c10::OutOfMemoryError&) {
    made.clear();
    return false;
  }
  c10::SmallVector<int64_t, 32> addresses;
  for (const auto& tensor : made) addresses.push_back(address_of(tensor));
  for (const auto& arg : args) addresses.push_back(arg.isTensor() ? address_of(arg.toTensor()) : 0);
  void* stream = device.is_cuda() ? c10::impl::VirtualGuardImpl(at::kCUDA).getStream(device).native_handle() : nullptr;
  for (const Launch& launch : route.launches) start(launch, addresses, static_cast<CUstream>(stream));
  made.pop_back();
  if (route.sums_bias) {
    Words axes{0};
    for (int64_t axis = 2; axis < args[0].toTensor().dim(); ++axis) axes.push_back(axis);
    at::sum_out(made.back(), args[0].toTensor(), axes);
  }
  return true;
}

std::shared_ptr<Beneath> beneath(const c10::OperatorHandle& op) {
  const std::lock_guard lock(state.mutex);
  return state.beneath.at(op);
}

void ask_python(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack, const std::string& key) {
  const auto kernels = beneath(op);
  const auto route = std::make_shared<Route>();
  const c10::RegistrationHandleRAII restore([outer = std::exchange(learning, route.get())] { learning = outer; });
  try {
    (kernels->python ? *kernels->python : kernels->theirs).callBoxed(op, keys, stack);
  } catch (const c10::Error& error) {  // another thread may just have taken the Python kernel away
    if (!std::strstr(error.what_without_backtrace(), "has been invalidated")) throw;
    return kernels->theirs.callBoxed(op, keys, stack);
  }
  if (route->number < 0 || key.empty()) return;
  for (const auto& value : torch::jit::last(*stack, op.schema().returns().size())) {
    const at::Tensor made = value.isTensor() ? value.toTensor() : at::Tensor();
    route->results.emplace_back();
    if (made.defined()) route->results.back() = Result{made.sizes().vec(), made.strides().vec(), made.scalar_type()};
  }
  const std::lock_guard lock(state.mutex);
  state.routes[key] = route;
}

// Only Python can see who made a call. Asking it costs a small part of what serving the call there would.
bool is_wanted() {
  if (state.everywhere) return true;
  const auto question = c10::Dispatcher::singleton().findSchema({"convforge::in_converted_model", ""});
  if (!question) return false;  // Python is ending, and has taken its operators away
  c10::Stack answer;
  question->getComputedKernelForDispatchKey(c10::DispatchKey::CPU).callBoxed(*question, {}, &answer);
  return answer.back().toBool();
}

void kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const auto args = torch::jit::last(*stack, op.schema().arguments().size());
  const std::string key = key_of(op, args);
  std::unique_lock lock(state.mutex);
  const auto found = state.routes.find(key);
  const auto route = found == state.routes.end() ? nullptr : found->second;
  lock.unlock();
  if (route && !is_wanted()) return beneath(op)->theirs.callBoxed(op, keys, stack);
  std::vector<at::Tensor> made;
  if (!route || !(route->launches.empty() || run(*route, args, made))) return ask_python(op, keys, stack, key);
  lock.lock();
  if (route->calls++ == 0) state.counted.push_back(route);
  lock.unlock();
  if (route->launches.empty()) return beneath(op)->theirs.callBoxed(op, keys, stack);
  torch::jit::drop(*stack, args.size());
  for (auto& tensor : made) stack->emplace_back(std::move(tensor));
}

c10::OperatorHandle aten(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow((std::string("aten::") + name).c_str(), "");
}

c10::SafeKernelFunction registered(const c10::OperatorHandle& op, const char* key) {
  return op.getComputedKernelForDispatchKey(c10::parseDispatchKey(key));
}

struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

extern "C" {

void use_driver(decltype(State::launch) launch, decltype(State::replace_address) replace_address,
                decltype(State::get_context) get_context) {
  state.launch = launch;
  state.replace_address = replace_address;
  state.get_context = get_context;
}

// Call it before the Python kernel is registered, and `cover` after that.
void keep_theirs(const char* name, const char* key) {
  const auto op = aten(name);
  const std::lock_guard lock(state.mutex);
  state.beneath[op] = std::make_shared<Beneath>(Beneath{registered(op, key)});
}

void cover(const char* name, const char* key) {
  const auto op = aten(name);
  const std::lock_guard lock(state.mutex);
  state.beneath[op] = std::make_shared<Beneath>(Beneath{state.beneath[op]->theirs, registered(op, key)});
  Silence silence;  // about overriding a kernel
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  const auto ours = c10::KernelFunction::makeFromBoxedFunction<kernel>();
  state.registrations.push_back(c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), c10::parseDispatchKey(key), ours, std::nullopt, nullptr, "convforge"));
}

void serve_everywhere(bool everywhere) { state.everywhere = everywhere; }

void uncover() { state.registrations.clear(); }

// The next two describe the call that this thread is serving in Python.
void add_launch(CUfunction function, unsigned programs, unsigned threads, unsigned shared_bytes, unsigned overlaps,
                const int64_t* words, size_t word_count, const Patch* patches, size_t patch_count,
                const char* const* maps, size_t map_count) {
  if (!learning) return;
  Launch launch{function, programs, threads, shared_bytes, overlaps, {words, words + word_count},
                {patches, patches + patch_count}, std::vector<CUtensorMap>(map_count)};
  for (size_t i = 0; i < map_count; ++i) std::memcpy(&launch.maps[i], maps[i], sizeof(CUtensorMap));
  learning->launches.push_back(std::move(launch));
}

void learn(int64_t number, int64_t workspace_bytes, bool sums_bias) {
  if (!learning) return;
  learning->number = number;
  learning->workspace_bytes = workspace_bytes;
  learning->sums_bias = sums_bias;
}

// Takes the calls of one route, and returns its number; or -1 if there are none.
int64_t collect(int64_t* calls) {
  const std::lock_guard lock(state.mutex);
  if (state.counted.empty()) return -1;
  const auto route = std::move(state.counted.front());
  state.counted.pop_front();
  *calls = std::exchange(route->calls, 0);
  return route->number;
}

void forget() {
  const std::lock_guard lock(state.mutex);
  state.routes.clear();
}

}  // extern "C"
