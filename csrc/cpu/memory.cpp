#include "memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <new>

namespace lobcod {
namespace {

constexpr std::size_t kCacheLine = 64, kHugePage = 2 << 20;
#ifdef __SANITIZE_ADDRESS__
constexpr std::size_t kStockBytes = 0;  // A reused buffer would hide an overrun.
#else
constexpr std::size_t kStockBytes = 96 << 20;
#endif
constexpr int kStockCount = 64;

// Oldest first.
struct Stock {
    Allocation items[kStockCount];
    int count = 0;
    std::size_t bytes = 0;

    Allocation take(int index) {
        const Allocation item = items[index];
        std::copy(items + index + 1, items + count, items + index);
        --count;
        bytes -= item.bytes;
        return item;
    }
    ~Stock() {
        while (count) std::free(take(0).data);
    }
};

thread_local Stock stock;

}  // namespace

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
    const auto address = reinterpret_cast<std::uintptr_t>(data);
    const auto begin = (address + kHugePage - 1) / kHugePage * kHugePage,
               end = (address + bytes) / kHugePage * kHugePage;
    if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

Allocation acquire(std::size_t bytes) {
    Stock& own = stock;
    for (int i = own.count - 1; i >= 0; --i)
        if (own.items[i].bytes >= bytes && own.items[i].bytes <= 2 * bytes) return own.take(i);

    const std::size_t alignment = bytes >= kHugePage / 2 && kStockBytes ? kHugePage : kCacheLine;
    if (alignment == kHugePage) bytes = round_up(bytes, kHugePage);
    void* data;
    if (posix_memalign(&data, alignment, bytes)) throw std::bad_alloc();
    prefer_huge_pages(data, bytes);
    return {data, bytes};
}

void release(Allocation allocation) noexcept {
    if (!allocation.data || allocation.bytes > kStockBytes) return std::free(allocation.data);
    Stock& own = stock;
    while (own.count == kStockCount || own.bytes + allocation.bytes > kStockBytes) std::free(own.take(0).data);
    own.items[own.count++] = allocation;
    own.bytes += allocation.bytes;
}

}  // namespace lobcod
