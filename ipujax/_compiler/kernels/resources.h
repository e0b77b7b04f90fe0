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
//
// The caller waits only for items that a helper has begun, never for a helper to start, so it is safe while XLA's
// threads are all held up by other devices. Waking one is slow, so a helper stays until the kernel ends.
class Team {
 public:
  using Work = std::function<void(Index item, Index member)>;
  using Starter = std::function<void(std::function<void()>)>;

  const Index size;

  Team(Index size, Starter start_helper) : size(size), start_helper_(std::move(start_helper)) {}
  Team(const Team&) = delete;
  ~Team() { std::atomic_store(current_.get(), std::shared_ptr<Round>()); }

  void share(Index items, const Work& work) { share(items, size, work); }

  // Among no more than so many `members`.
  void share(Index items, Index members, const Work& work) {
    std::shared_ptr<Round> round(new Round{items, members, &work});
    std::atomic_store(current_.get(), round);
    for (; started_ < std::min({size, members, items}); started_++) {
      start_helper_([current = current_, member = started_] {
        for (; auto round = std::atomic_load(current.get()); std::this_thread::yield()) round->take_items(member);
      });
    }
    round->take_items(0);
    while (round->finished < items) std::this_thread::yield();
  }

 private:
  struct Round {
    Index items, members;
    const Work* work;
    std::atomic<Index> taken{0}, finished{0};

    void take_items(Index member) {
      for (Index item; member < members && (item = taken++) < items; finished++) (*work)(item, member);
    }
  };

  Starter start_helper_;
  Index started_ = 1;
  // Empty once the kernel has ended. A late helper outlives the team, and finds it so.
  std::shared_ptr<std::shared_ptr<Round>> current_ = std::make_shared<std::shared_ptr<Round>>();
};
