#include "streams.h"

#include <Python.h>

#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <set>

#include "records.h"

namespace sim {

struct Callback {
  Ticket ticket;
  std::function<void()> run;
};

static struct Streams {
  std::mutex mutex;
  std::condition_variable progress;
  // The first lanes are the devices' default streams.
  std::vector<Clock> clocks = std::vector<Clock>(DEVICES);
  std::vector<c10::DeviceIndex> devices = {0, 1, 2, 3, 4, 5, 6, 7};
  std::map<Lane, std::set<uint64_t>> in_flight;
  std::map<Lane, std::map<uint64_t, Callback>> queued;  // kernels that wait for their turn
  std::list<Callback> unlearned;
  Clock waited_for;
  size_t queue_limit = 1024;
  bool full_queue_holds_gil = false;
}& streams = *new Streams;

static thread_local c10::DeviceIndex thread_device = 0;
static thread_local c10::StreamId thread_streams[DEVICES] = {};

static Clock& polled_by_thread() {
  static thread_local Clock* clock = new Clock;
  return *clock;
}

void Clock::set(Lane lane, uint64_t tick) {
  if (lane >= ticks.size()) ticks.resize(lane + 1);
  ticks[lane] = tick;
}

void Clock::join(const Clock& other) {
  size_t size = other.ticks.size();
  if (size > ticks.size()) ticks.resize(size);
  uint64_t* ours = ticks.data();
  const uint64_t* theirs = other.ticks.data();
  for (size_t lane = 0; lane < size; lane++) {
    if (theirs[lane] > ours[lane]) ours[lane] = theirs[lane];
  }
}

c10::DeviceIndex& current_device() { return thread_device; }

c10::DeviceIndex or_current(c10::DeviceIndex device) { return device < 0 ? thread_device : device; }

c10::Stream current_stream(c10::DeviceIndex device) {
  device = or_current(device);
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(SIM, device), thread_streams[device]);
}

void set_current_stream(c10::Stream stream) { thread_streams[stream.device_index()] = stream.id(); }

c10::Stream new_stream(c10::DeviceIndex device) {
  std::lock_guard lock(streams.mutex);
  streams.clocks.emplace_back();
  streams.devices.push_back(device = or_current(device));
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(SIM, device), streams.clocks.size() - 1);
}

Lane lane_of(c10::Stream stream) {
  return stream.id() ? stream.id() : or_current(stream.device_index());
}

Clock clock_of(Lane lane) {
  std::lock_guard lock(streams.mutex);
  return streams.clocks[lane];
}

Clock clock_of_device(c10::DeviceIndex device) {
  std::lock_guard lock(streams.mutex);
  Clock all;
  for (Lane lane = 0; lane < streams.clocks.size(); lane++) {
    if (streams.devices[lane] == or_current(device)) all.join(streams.clocks[lane]);
  }
  return all;
}

void follow(c10::Stream stream, const Clock& clock) {
  std::lock_guard lock(streams.mutex);
  streams.clocks[lane_of(stream)].join(clock);
}

void limit_queue(size_t launches, bool holds_gil) {
  std::lock_guard lock(streams.mutex);
  streams.queue_limit = launches;
  streams.full_queue_holds_gil = holds_gil;
}

static bool has_room() {
  size_t waiting = 0;
  for (auto& [lane, ticks] : streams.in_flight) waiting += ticks.size();
  return waiting < streams.queue_limit;
}

// A driver's queue is finite, and some launchers keep the GIL while they wait for room in it.
static void await_room() {
  std::unique_lock lock(streams.mutex);
  if (has_room()) return;
  bool holds_gil = streams.full_queue_holds_gil;
  lock.unlock();
  PyGILState_STATE before = PyGILState_Ensure();
  PyThreadState* python = holds_gil ? nullptr : PyEval_SaveThread();
  lock.lock();
  streams.progress.wait(lock, has_room);
  lock.unlock();
  if (python) PyEval_RestoreThread(python);
  PyGILState_Release(before);
}

Ticket launch(c10::Stream stream) {
  await_room();
  std::lock_guard lock(streams.mutex);
  Lane lane = lane_of(stream);
  Clock& clock = streams.clocks[lane];
  clock.join(streams.waited_for);
  clock.join(polled_by_thread());
  uint64_t tick = clock.at(lane) + 1;
  clock.set(lane, tick);
  streams.in_flight[lane].insert(tick);
  return {lane, tick, clock};
}

// Whether all that `clock` covers has ended, leaving aside `except`. The caller holds the lock.
static bool has_ended(const Clock& clock, const Ticket* except = nullptr) {
  for (auto& [lane, ticks] : streams.in_flight) {
    uint64_t oldest = *ticks.begin();
    bool is_excepted = except && except->lane == lane && except->tick == oldest;
    if (!is_excepted && clock.covers(lane, oldest)) return false;
  }
  return true;
}

static bool block_until_ended(const Clock& clock, const Ticket* except, Timeout timeout) {
  auto is_over = [&] { return has_ended(clock, except); };
  std::unique_lock lock(streams.mutex);
  if (is_over()) return true;
  // Python threads move the bytes of collectives, so they need the GIL.
  PyThreadState* python = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  bool ended = true;
  if (timeout) {
    ended = streams.progress.wait_for(lock, *timeout, is_over);
  } else {
    streams.progress.wait(lock, is_over);
  }
  lock.unlock();
  if (python) PyEval_RestoreThread(python);
  return ended;
}

void await_turn(const Ticket& ticket) { block_until_ended(ticket.clock, &ticket, {}); }

// Marks an operation as ended, and takes a queued kernel that now has its turn.
static std::optional<Callback> end_and_take_next(const Ticket& ended) {
  std::lock_guard lock(streams.mutex);
  streams.in_flight[ended.lane].erase(ended.tick);
  if (streams.in_flight[ended.lane].empty()) streams.in_flight.erase(ended.lane);
  streams.progress.notify_all();
  for (auto& [lane, kernels] : streams.queued) {
    Callback& first = kernels.begin()->second;
    if (has_ended(first.ticket.clock, &first.ticket)) {
      Callback next = std::move(first);
      kernels.erase(kernels.begin());
      if (kernels.empty()) streams.queued.erase(next.ticket.lane);
      return next;
    }
  }
  return {};
}

void finish(const Ticket& ticket) {
  for (auto next = end_and_take_next(ticket); next; next = end_and_take_next(next->ticket)) {
    try {
      next->run();
    } catch (const std::exception& error) {
      std::string text = error.what();
      report("a queued kernel failed: " + text.substr(0, text.find('\n')));
    }
  }
}

void run_in_turn(const Ticket& ticket, std::function<void()> kernel) {
  {
    std::lock_guard lock(streams.mutex);
    if (!has_ended(ticket.clock, &ticket)) {
      streams.queued[ticket.lane][ticket.tick] = {ticket, std::move(kernel)};
      return;
    }
  }
  try {
    kernel();
  } catch (...) {
    finish(ticket);
    throw;
  }
  finish(ticket);
}

static void learn(Clock& known, const Clock& ended) {
  // Held throughout, so that no thread goes on while another runs a callback that it relies on.
  static auto& learning = *new std::mutex;
  std::list<Callback> due;  // destroyed outside the locks: freeing a tensor may need the GIL
  std::lock_guard one_at_a_time(learning);
  {
    std::lock_guard lock(streams.mutex);
    known.join(ended);
    for (auto next = streams.unlearned.begin(); next != streams.unlearned.end();) {
      auto each = next++;
      if (known.covers(each->ticket.lane, each->ticket.tick)) {
        due.splice(due.end(), streams.unlearned, each);
      }
    }
  }
  for (auto& callback : due) callback.run();
}

bool host_wait(const Clock& clock, const char* reason, Timeout timeout) {
  count_with_thread("waits", reason);
  if (!block_until_ended(clock, nullptr, timeout)) return false;
  learn(streams.waited_for, clock);
  return true;
}

bool host_poll(const Clock& clock, const char* reason) {
  {
    std::unique_lock lock(streams.mutex);
    if (!has_ended(clock)) {
      // A loop of polls takes nothing from a GPU. Here it would keep the GIL from the collectives.
      lock.unlock();
      block_until_ended(clock, nullptr, std::chrono::milliseconds(1));
      return false;
    }
  }
  count_with_thread("polls", reason);
  learn(polled_by_thread(), clock);
  return true;
}

Clock waited_for_by_host() {
  std::lock_guard lock(streams.mutex);
  return streams.waited_for;
}

Clock known_to_host() {
  Clock known = waited_for_by_host();
  known.join(polled_by_thread());
  return known;
}

void when_host_learns(const Ticket& ticket, std::function<void()> callback) {
  std::lock_guard lock(streams.mutex);
  streams.unlearned.push_back({ticket, std::move(callback)});
}

}  // namespace sim
