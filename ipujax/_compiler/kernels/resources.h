// What a kernel borrows from XLA: memory and threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>
#include <thread>

#include "vectors.h"

inline Index divide_up(Index count, Index size) { return (count + size - 1) / size; }

inline Index round_up(Index count, Index size) { return divide_up(count, size) * size; }

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }

  // One of `parts` nearly equal pieces.
  Range part(Index which, Index parts) const {
    return {begin + size() * which / parts, begin + size() * (which + 1) / parts};
  }
};

// Hands out pieces of one buffer. With no buffer it only counts, which tells Python how large one to ask XLA for.
class Workspace {
 public:
  explicit Workspace(void* buffer) : buffer_(static_cast<char*>(buffer)) {}

  Index bytes() const { return used_; }

  template <typename T = float>
  T* take(Index count) {
    Index start = used_;
    used_ += round_up(count * sizeof(T), kCacheLine);
    return buffer_ ? reinterpret_cast<T*>(buffer_ + start) : nullptr;
  }

  template <typename Function>
  const Index* table(Index count, Function entry) {
    Index* entries = take<Index>(count);
    for (Index i = 0; entries && i < count; i++) entries[i] = entry(i);
    return entries;
  }

  const Index* multiples(Index count, Index stride) {
    return table(count, [=](Index i) { return i * stride; });
  }

 private:
  char* buffer_;
  Index used_ = 0;
};

// Shares items of work between the calling thread and XLA's. No result may depend on who takes an item.
struct Team {
  Index size;
  std::function<void(std::function<void()>)> start_helper;

  Team at_most(Index members) const { return {std::min(size, members), start_helper}; }

  // Calls work(item, member) for every item. The caller waits only for items that a helper has begun, never for a
  // helper to start, so it is safe while XLA's threads are all held up by other devices.
  void share(Index items, const std::function<void(Index, Index)>& work) const {
    struct Progress {
      std::atomic<Index> taken{0}, finished{0};
    };
    auto progress = std::make_shared<Progress>();  // a late helper outlives this call, and finds nothing left
    auto take_items = [progress, items, &work](Index member) {
      for (Index item; (item = progress->taken++) < items; progress->finished++) work(item, member);
    };
    for (Index member = 1; member < std::min(size, items); member++) start_helper([=] { take_items(member); });
    take_items(0);
    while (progress->finished < items) std::this_thread::yield();
  }
};
