// Checks the portable build against sums in double precision. It needs no Python, so an emulator can run it.
#include <cmath>
#include <cstdio>
#include <random>

#include "../layer.h"

namespace lobcod {
namespace {

using Floats = std::vector<float>;
using Doubles = std::vector<double>;

Axis axis(Index size, Index kernel, Index stride, Index padding) {
    return {size, (size + 2 * padding - kernel) / stride + 1, kernel, stride, padding};
}

Floats normal(Index count, double density, std::mt19937& random) {
    Floats values(count);
    for (float& value : values)
        if (std::bernoulli_distribution(density)(random)) value = std::normal_distribution<float>()(random);
    return values;
}

double relative_error(const Floats& found, const Doubles& expected) {
    double error = 0, norm = 0;
    for (std::size_t i = 0; i < found.size(); ++i)
        error += std::pow(found[i] - expected[i], 2), norm += std::pow(expected[i], 2);
    return std::sqrt(error / norm);
}

// Calls visit(place in the signal, in the code, in the weight) for each product of the convolution.
template <class Visit>
void for_each_product(const Geometry& g, Visit visit) {
    Index in_code = 0;
    for_each_block(g.all_needles(), {1, 1, 1}, [&](const Region& needle) {
        const Region patch = g.under(needle);
        for (Index in_weight = 0; in_weight < g.atoms * g.patch(); ++in_weight) {
            const Index x = patch.columns.begin + in_weight % g.x.kernel;
            const Index y = patch.rows.begin + in_weight / g.x.kernel % g.y.kernel;
            const Index pixel = (needle.samples.begin * g.y.size + y) * g.x.size + x;
            const Index channel = in_weight / (g.x.kernel * g.y.kernel) % g.channels;
            if (y >= 0 && y < g.y.size && x >= 0 && x < g.x.size)
                visit(pixel * g.channels + channel, in_code + in_weight / g.patch(), in_weight);
        }
        in_code += g.atoms;
    });
}

bool check(const Geometry& g, Policy policy) {
    std::mt19937 random(0);
    const Floats signal = normal(g.batch * g.sample_size(), 1, random);
    const Floats code = normal(g.all_needles().count() * g.atoms, 0.3, random);
    const Floats weight = normal(g.atoms * g.patch(), 1, random);
    const float threshold = 0.5;

    Doubles analysed(code.size()), synthesised(signal.size()), correlated(weight.size());
    for_each_product(g, [&](Index s, Index c, Index w) {
        analysed[c] += double(signal[s]) * weight[w];
        synthesised[s] += double(code[c]) * weight[w];
        correlated[w] += double(signal[s]) * code[c];
    });
    Doubles shrunk, gated;
    for (std::size_t c = 0; c < code.size(); ++c) {
        shrunk.push_back(analysed[c] - std::clamp<double>(analysed[c], -threshold, threshold));
        gated.push_back(code[c] != 0 ? analysed[c] : 0);
    }

    bool passed = true;
    const auto expect = [&](const char* name, const Doubles& expected, auto compute) {
        Floats found(expected.size(), NAN);
        compute(found.data());
        const double error = relative_error(found, expected);
        std::printf("%s: error %.1e\n", name, error);
        passed &= error < 1e-5;
    };
    const auto layer = make_portable_layer(g, 3, policy);
    const auto atoms = layer->weight(weight.data());
    expect("analysis", shrunk, [&](float* out) {
        layer->analysis(signal.data(), *atoms, {out, 1, {}, Finish::kSoft, {&threshold, {}}, nullptr, nullptr});
    });
    expect("gated analysis", gated, [&](float* out) {
        layer->analysis(signal.data(), *atoms, {out, 1, {}, Finish::kGate, {}, code.data(), nullptr});
    });
    expect("synthesis", synthesised, [&](float* out) {
        layer->synthesis(code.data(), *atoms, {out, 1, {}, Finish::kNone, {}, nullptr, nullptr});
    });
    expect("correlation", correlated, [&](float* out) {
        const auto sum = layer->correlation();
        sum->add(signal.data(), code.data(), 1);
        sum->total(out);
    });
    return passed;
}

}  // namespace
}  // namespace lobcod

int main() {
    using namespace lobcod;
    const Geometry geometries[] = {{2, 1, 37, axis(21, 7, 2, 3), axis(30, 7, 2, 3)},
                                   {1, 12, 19, axis(9, 3, 2, 0), axis(90, 12, 2, 5)},
                                   {2, 16, 21, axis(11, 3, 1, 1), axis(13, 3, 1, 1)},
                                   {3, 5, 8, axis(1, 1, 1, 0), axis(200, 9, 3, 2)}};
    bool passed = true;
    for (const Geometry& g : geometries)
        for (Policy policy : {Policy::kDirect, Policy::kSparse, Policy::kTiles, Policy::kUnfolded, Policy::kStrips})
            passed &= check(g, policy);
    return passed ? 0 : 1;
}
