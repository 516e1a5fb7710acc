// The real DFT of `Method::kFourier` and its transpose, as fast transforms of one column of vectors at a time.
#pragma once

#include "../transform.h"
#include "simd.h"

namespace lobcod {
namespace {

// The sums of a sequence times the cosine and the sine of one frequency.
struct Bin {
    Vec cosine, sine;

    Bin() = default;
    Bin(Vec cosine, Vec sine) : cosine(cosine), sine(sine) {}
    // Spelled out, because GCC would copy the whole in halves of vectors, for which the next load must wait.
    Bin(const Bin& other) : cosine(other.cosine), sine(other.sine) {}
    void operator=(const Bin& other) { cosine = other.cosine, sine = other.sine; }
};

// A transform is halved until it has `Base` inputs, which are then summed directly.
template <int Base>
class Fourier {
  public:
    explicit Fourier(const Transform& t) : size_(t.inputs()), turns_(t.turns.data()) {
        for (int k = 0; k < Base; ++k) base_turns_[k] = turns_[k * (size_ / Base)];
    }

    // Calls put(frequency, bin) for each up to half the size, of the sequence get(0), get(1) and so on.
    template <class Get, class Put>
    LOBCOD_INLINE void forward(Get get, Put put) {
        Bin *from = spectra_[0], *to = spectra_[1];
        Index count = size_ / Base, size = Base;
        for (Index first = 0; first < count; ++first)
            sum([&](int k) { return get(first + k * count); }, from + first * bins(size));
        for (; (count /= 2) > 1; size *= 2, std::swap(from, to)) {
            for (Index first = 0; first < count; ++first)
                join(from + first * bins(size), size, count,
                     [out = to + first * bins(2 * size)](Index f, Bin bin) { out[f] = bin; });
        }
        join(from, size, 1, put);
    }

    // The transpose, except that the first and the last bin count half.
    template <class Get, class Put>
    LOBCOD_INLINE void backward(Get get, Put put) {
        Bin *from = spectra_[0], *to = spectra_[1];
        Index count = 2, size = size_ / 2;
        split(get, size, 1, from);
        for (; size > Base; count *= 2, size /= 2, std::swap(from, to)) {
            for (Index first = 0; first < count; ++first)
                split([in = from + first * bins(size)](Index f) { return in[f]; }, size / 2, count,
                      to + first * bins(size / 2));
        }
        for (Index first = 0; first < count; ++first)
            spread(from + first * bins(size), [&](int k, Vec value) { put(first + k * count, value); });
    }

  private:
    static constexpr Index bins(Index size) { return (size >> 1) + 1; }

    // Inputs k and Base - k share their cosines, and their sines but for the sign.
    template <class Get>
    LOBCOD_INLINE void sum(Get get, Bin* out) const {
        Vec even[Base / 2 + 1], odd[Base / 2 + 1];
        LOBCOD_UNROLL
        for (int k = 0; k <= Base / 2; ++k) {
            const Vec value = get(k), mirror = 2 * k % Base ? get(Base - k) : kNothing;
            even[k] = value + mirror, odd[k] = value - mirror;
        }
        LOBCOD_UNROLL
        for (int f = 0; f <= Base / 2; ++f) {
            Bin bin{kNothing, kNothing};
            LOBCOD_UNROLL
            for (int k = 0; k <= Base / 2; ++k) add_turned(bin, f * k % Base, {even[k], odd[k]});
            out[f] = bin;
        }
    }

    template <class Put>
    LOBCOD_INLINE void spread(const Bin* in, Put put) const {
        Bin values[Base / 2 + 1];
        LOBCOD_UNROLL
        for (int f = 0; f <= Base / 2; ++f) values[f] = {(2 * f % Base ? 1 : 0.5f) * in[f].cosine, in[f].sine};
        LOBCOD_UNROLL
        for (int k = 0; k <= Base / 2; ++k) {
            Bin halves{kNothing, kNothing};
            LOBCOD_UNROLL
            for (int f = 0; f <= Base / 2; ++f) add_turned(halves, f * k % Base, values[f]);
            put(k, halves.cosine + halves.sine);
            if (2 * k % Base) put(Base - k, halves.cosine - halves.sine);
        }
    }

    // `angle` is a constant once the loops are unrolled, so the right angles cost no product.
    LOBCOD_INLINE void add_turned(Bin& sums, int angle, Bin value) const {
        if (4 * angle % Base) {
            sums.cosine += base_turns_[angle].cosine * value.cosine, sums.sine += base_turns_[angle].sine * value.sine;
        } else if (2 * angle % Base) {
            sums.sine += 2 * angle < Base ? value.sine : -value.sine;
        } else {
            sums.cosine += angle ? -value.cosine : value.cosine;
        }
    }

    // From the spectra of a sequence's even and odd members, of `size` each, which lie `count` spectra apart.
    template <class Put>
    LOBCOD_INLINE void join(const Bin* evens, Index size, Index count, Put put) const {
        const Bin* const odds = evens + count * bins(size);
        const auto butterfly = [&](Index f) {
            const auto [cosine, sine] = turns_[f * count];
            const Bin even = evens[f], odd = odds[f];
            const Bin turned{cosine * odd.cosine - sine * odd.sine, sine * odd.cosine + cosine * odd.sine};
            put(f, Bin{even.cosine + turned.cosine, even.sine + turned.sine});
            put(size - f, Bin{even.cosine - turned.cosine, turned.sine - even.sine});
        };
        put(0, Bin{evens[0].cosine + odds[0].cosine, Vec{}});
        put(size, Bin{evens[0].cosine - odds[0].cosine, Vec{}});
        for (Index f = 1; 2 * f < size; ++f) butterfly(f);
        if (size % 2 == 0) put(size / 2, Bin{evens[size / 2].cosine, odds[size / 2].cosine});
    }

    template <class Get>
    LOBCOD_INLINE void split(Get get, Index size, Index count, Bin* evens) const {
        Bin* const odds = evens + count * bins(size);
        for (Index f = 0; 2 * f <= size; ++f) {
            const auto [cosine, sine] = turns_[f * count];
            const Bin low = get(f), high = get(size - f), turned{low.cosine - high.cosine, low.sine + high.sine};
            evens[f] = {low.cosine + high.cosine, low.sine - high.sine};
            odds[f] = {cosine * turned.cosine + sine * turned.sine, cosine * turned.sine - sine * turned.cosine};
        }
    }

    const Index size_;
    const Turn* const turns_;
    Turn base_turns_[Base];
    Bin spectra_[2][kMostFourierInputs / 2 + kMostFourierInputs / Base];
};

template <class Visit>
LOBCOD_INLINE void with_fourier(const Transform& t, Visit visit) {
    with_constant<kMostFourierBase - kLeastFourierBase + 1>(fourier_base(t.inputs()) - kLeastFourierBase + 1,
                                                            [&](auto n) {
                                                                Fourier<n + kLeastFourierBase - 1> fourier(t);
                                                                visit(fourier);
                                                            });
}

}  // namespace
}  // namespace lobcod
