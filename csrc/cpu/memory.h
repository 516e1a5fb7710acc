// Scratch memory, and the cost of touching memory for the first time.
#pragma once

#include <cstddef>
#include <utility>

#include "geometry.h"

namespace lobcod {

// Asks for huge pages under a large result: faulting it in 4 KB at a time can take longer than computing it.
void prefer_huge_pages(void* data, std::size_t bytes);

struct Allocation {
    void* data = nullptr;
    std::size_t bytes = 0;
};

// Each thread keeps a bounded stock of what it released, so that repeated calls fault nothing in.
Allocation acquire(std::size_t bytes);
void release(Allocation allocation) noexcept;

// Uninitialised and aligned to a cache line. One vector may be read or written past its end.
template <class T>
class Buffer {
  public:
    Buffer() = default;
    explicit Buffer(Index count) : allocation_(acquire(count * sizeof(T) + 64)) {}
    Buffer(Buffer&& other) noexcept : allocation_(std::exchange(other.allocation_, {})) {}
    Buffer& operator=(Buffer&& other) noexcept {
        std::swap(allocation_, other.allocation_);
        return *this;
    }
    ~Buffer() { release(allocation_); }

    T* data() const { return static_cast<T*>(allocation_.data); }
    T& operator[](Index i) const { return data()[i]; }
    explicit operator bool() const { return allocation_.data != nullptr; }

  private:
    Allocation allocation_;
};

inline Buffer<float> zeros(Index count) {
    Buffer<float> buffer(count);
    std::fill_n(buffer.data(), count, 0.0f);
    return buffer;
}

}  // namespace lobcod
