// The calling thread, and whichever of XLA's pool threads are free to help it.
#pragma once

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#include "call.h"
#include "xla_abi.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace ntkbatch {

// Subnormal numbers count as zero, as they do in XLA: x86 takes some 100 cycles over each.
class FlushSubnormals {
 public:
#if defined(__x86_64__)
  FlushSubnormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  unsigned saved_;
#else
  FlushSubnormals() {}
#endif
};

// The caller takes tasks too, and waits only for those that a running helper has taken. So it
// finishes even if the pool never starts a helper, as when every pool thread is such a caller.
class PoolTeam : public Team {
 public:
  PoolTeam(const xla::CallFrame& frame, int workers) : Team{&PoolTeam::share} {
    if (workers > 1) board_.reset(new Board);
    for (int worker = 1; worker < workers; ++worker) {
      ++board_->owners;
      auto* helper = new Helper{Owned(board_.get()), worker};
      xla::Schedule request{sizeof request, nullptr, frame.ctx, &PoolTeam::help, helper};
      if (xla::Error* error = frame.api->schedule(&request)) {  // There is no pool.
        xla::DestroyError destroy{sizeof destroy, nullptr, error};
        frame.api->destroy_error(&destroy);
        delete helper;
        break;
      }
    }
  }

  ~PoolTeam() {
    if (!board_) return;
    std::lock_guard<std::mutex> lock(board_->mutex);
    board_->closed = true;
    ++board_->round;
    board_->changed.notify_all();
  }

 private:
  using Task = void (*)(void*, Index, int);

  // Outlives the call, since a helper may start after it has returned.
  struct Board {
    std::mutex mutex;
    std::condition_variable changed;
    std::atomic<Index> round{0}, next{0};
    std::atomic<int> helping{0}, owners{1};
    const std::thread::id caller = std::this_thread::get_id();
    bool open = false, closed = false;
    Index tasks = 0;
    Task task = nullptr;
    void* data = nullptr;

    void drain(int worker) {
      for (Index i; (i = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
        task(data, i, worker);
      }
    }

    // Rounds follow each other within microseconds, which is less than it takes to wake a thread.
    template <class Ready>
    std::unique_lock<std::mutex> await(Ready ready) {
      for (int spin = 0; spin < 400 && !ready(); ++spin) std::this_thread::yield();
      std::unique_lock<std::mutex> lock(mutex);
      // Not `changed.wait`, which needs the C++ library of GCC 12 once it is built with it.
      while (!ready()) pthread_cond_wait(changed.native_handle(), mutex.native_handle());
      return lock;
    }
  };

  // Not `std::shared_ptr`, which needs glibc 2.32 once it is built with it.
  struct Release {
    void operator()(Board* board) const {
      if (--board->owners == 0) delete board;
    }
  };
  using Owned = std::unique_ptr<Board, Release>;

  struct Helper {
    Owned board;
    int worker;
  };

  static void share(Team* team, Index tasks, Task task, void* data) {
    Board* board = static_cast<PoolTeam*>(team)->board_.get();
    if (!board || tasks == 1) {
      for (Index i = 0; i < tasks; ++i) task(data, i, 0);
      return;
    }
    {
      std::lock_guard<std::mutex> lock(board->mutex);
      board->tasks = tasks, board->task = task, board->data = data;
      board->next = 0;
      board->open = true;
      ++board->round;
    }
    board->changed.notify_all();
    board->drain(0);
    auto lock = board->await([&] { return board->helping == 0; });
    board->open = false;
  }

  static void help(void* data) {
    std::unique_ptr<Helper> helper(static_cast<Helper*>(data));
    Board& board = *helper->board;
    // A pool whose queue is full runs the helper on the spot, where it would wait for itself.
    if (std::this_thread::get_id() == board.caller) return;
    FlushSubnormals flush;
    for (Index seen = 0;;) {
      auto lock = board.await([&] { return board.round != seen; });
      seen = board.round;
      if (board.closed) return;
      if (!board.open) continue;
      ++board.helping;
      lock.unlock();
      board.drain(helper->worker);
      lock.lock();
      if (--board.helping == 0) board.changed.notify_all();
    }
  }

  Owned board_;
};

}  // namespace ntkbatch
