// The order of work. Each stream numbers its operations, and a vector clock says which operations
// are sure to have ended before another begins. A GPU could reorder all the rest.
#pragma once

#include <c10/core/Stream.h>

#include <chrono>
#include <functional>
#include <optional>
#include <vector>

namespace sim {

constexpr auto SIM = c10::DeviceType::PrivateUse1;
constexpr int DEVICES = 8;

using Lane = size_t;  // a stream's number, among those of all devices

struct Clock {
  std::vector<uint64_t> ticks;  // by lane

  uint64_t at(Lane lane) const { return lane < ticks.size() ? ticks[lane] : 0; }
  bool covers(Lane lane, uint64_t tick) const { return at(lane) >= tick; }
  void set(Lane lane, uint64_t tick);
  void join(const Clock& other);
};

// An operation that has been launched. Its clock covers itself and all that it follows.
struct Ticket {
  Lane lane = 0;
  uint64_t tick = 0;
  Clock clock;
};

c10::DeviceIndex& current_device();
c10::DeviceIndex or_current(c10::DeviceIndex device);
c10::Stream current_stream(c10::DeviceIndex device = -1);
void set_current_stream(c10::Stream stream);
c10::Stream new_stream(c10::DeviceIndex device);
Lane lane_of(c10::Stream stream);

Clock clock_of(Lane lane);
Clock clock_of_device(c10::DeviceIndex device);
void follow(c10::Stream stream, const Clock& clock);

// An operation is in flight from `launch` to `finish`, and may touch memory once it has its turn.
Ticket launch(c10::Stream stream);  // blocks while the queue is full
void limit_queue(size_t launches, bool holds_gil);
void await_turn(const Ticket& ticket);
void finish(const Ticket& ticket);

// Runs `kernel` and finishes: now if it has its turn, or else on the thread that gives it its turn.
void run_in_turn(const Ticket& ticket, std::function<void()> kernel);

// The host learns that work has ended in two ways. A wait teaches every thread. A poll teaches only
// the thread that polls, or a watcher thread would hide the waits that other threads leave out.
using Timeout = std::optional<std::chrono::milliseconds>;
bool host_wait(const Clock& clock, const char* reason, Timeout timeout = {});
bool host_poll(const Clock& clock, const char* reason);
Clock waited_for_by_host();
Clock known_to_host();  // that, and what this thread has polled

// Runs `callback` when a thread first learns that the operation has ended.
void when_host_learns(const Ticket& ticket, std::function<void()> callback);

}  // namespace sim
