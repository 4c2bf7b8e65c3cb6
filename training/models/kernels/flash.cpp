// Causal attention over a packed batch, and its gradient. No scores are kept, and all arithmetic is fp32.
// It is compiled for a KEY_DIM and a VALUE_DIM. A vector's lanes are queries, so a softmax never sums across lanes.

#include <algorithm>
#include <vector>

#include "numbers.h"

const int QUERIES = 2 * LANES;  // in a block
const int ROWS = LANES == 16 ? 8 : 4;  // as many as there are registers for
const int TILE = 64;  // keys whose scores stay in the first cache
const int KEY_WIDTH = rounded_up(KEY_DIM, QUERIES);
const int VALUE_WIDTH = rounded_up(VALUE_DIM, QUERIES);
using Lanes = float[QUERIES];

// `output`, [ROWS, QUERIES], becomes or gains `left`, [ROWS, depth], times `right`, [depth, QUERIES].
template <bool ADDS>
static inline void multiply(const float* left, Int row_stride, Int depth_stride, const float* right, Int right_stride,
                            Int depth, float* output, Int output_stride) {
    Vector sums[ROWS][2] = {};
    for (Int k = 0; k < depth; k++)
#pragma GCC unroll 8
        for (int row = 0; row < ROWS; row++)
            for (int v = 0; v < 2; v++)
                sums[row][v] += left[row * row_stride + k * depth_stride] * ((const Vector*)(right + k * right_stride))[v];
#pragma GCC unroll 8
    for (int row = 0; row < ROWS; row++)
        for (int v = 0; v < 2; v++) {
            Vector& place = ((Vector*)(output + row * output_stride))[v];
            place = ADDS ? place + sums[row][v] : sums[row][v];
        }
}

// One key head of one segment. Its queries are counted through the tokens and the heads that share it.
struct Task {
    Int head, heads, group, query_start, key_start, queries, keys, shared;

    Task(Int number, const int* query_bounds, const int* key_bounds, Int heads, Int group)
        : head(number % heads), heads(heads), group(group) {
        Int segment = number / heads;
        query_start = query_bounds[segment];
        key_start = key_bounds[segment];
        keys = key_bounds[segment + 1] - key_start;
        shared = keys - (query_bounds[segment + 1] - query_start);
        queries = (keys - shared) * group;
    }

    Int query_row(Int query) const { return ((query_start + query / group) * heads + head) * group + query % group; }
    Int key_row(Int key) const { return (key_start + key) * heads + head; }
    // How many keys a query sees. Those that only fill a block count as the last.
    Int seen(Int query) const { return std::min(shared + query / group + 1, keys); }
};

// A task's keys or values in fp32, filled up with zeros.
template <int DIM, int WIDTH>
static std::vector<float> gathered(const Task& task, const Number* states) {
    std::vector<float> rows(rounded_up(task.keys, ROWS) * WIDTH);
    for (Int t = 0; t < task.keys; t++)
        for (int d = 0; d < DIM; d++) rows[t * WIDTH + d] = widened(states[task.key_row(t) * DIM + d]);
    return rows;
}

// A block of queries or of their outputs' gradients, both ways round.
template <int DIM, int WIDTH>
struct Block {
    alignas(64) float rows[QUERIES][WIDTH] = {};
    alignas(64) Lanes columns[DIM];

    Block(const Task& task, Int first, const Number* states, float scale) {
        for (int q = 0; q < QUERIES && first + q < task.queries; q++) {
            const Number* own = states + task.query_row(first + q) * DIM;
            for (int d = 0; d < DIM; d++) rows[q][d] = widened(own[d]) * scale;
        }
        for (int q = 0; q < QUERIES; q++)
            for (int d = 0; d < DIM; d++) columns[d][q] = rows[q][d];
    }

    // [count, QUERIES]: the products with so many keys or values.
    void dots(const float* states, Int count, float* output) const {
        for (Int t = 0; t < count; t += ROWS)
            multiply<false>(states + t * WIDTH, WIDTH, 1, *columns, QUERIES, DIM, output + t * QUERIES, QUERIES);
    }

    // Each of so many keys' gradients gains this block's rows, by its `weights`.
    void spread(const float* weights, Int count, float* gradients) const {
        for (Int t = 0; t < count; t += ROWS)
            for (int d = 0; d < WIDTH; d += QUERIES)
                multiply<true>(weights + t * QUERIES, QUERIES, 1, *rows + d, WIDTH, QUERIES, gradients + t * WIDTH + d, WIDTH);
    }
};

// `sums`, [WIDTH, QUERIES], gains so many keys or values, by each query's `weights`.
template <int DIM, int WIDTH>
static inline void add_weighted(const float* states, const float* weights, Int count, Lanes* sums) {
    for (int d = 0; d < DIM; d += ROWS) multiply<true>(states + d, 1, WIDTH, weights, QUERIES, count, sums[d], QUERIES);
}

template <int DIM>
static inline void store(const Task& task, Int first, const Lanes* sums, const float* factors, Number* output) {
    for (int q = 0; q < QUERIES && first + q < task.queries; q++) {
        Number* own = output + task.query_row(first + q) * DIM;
        for (int d = 0; d < DIM; d++) own[d] = rounded(sums[d][q] * factors[q]);
    }
}

// A segment's queries are those of the last of its keys. `softmax` gets each query's highest score and 1 / sum.
extern "C" void forward(const Number* query, const Number* key, const Number* value, const int* query_bounds,
                        const int* key_bounds, Number* output, float* softmax, Int segments, Int heads, Int group,
                        double scale) {
#pragma omp parallel for schedule(dynamic)
    for (Int number = 0; number < segments * heads; number++) {
        Task task(number, query_bounds, key_bounds, heads, group);
        auto keys = gathered<KEY_DIM, KEY_WIDTH>(task, key);
        auto values = gathered<VALUE_DIM, VALUE_WIDTH>(task, value);
        std::vector<Vector> room(2 * rounded_up(task.keys, ROWS));
        float* scores = (float*)room.data();
        for (Int first = 0; first < task.queries; first += QUERIES) {
            int count = task.seen(first + QUERIES - 1);
            Block<KEY_DIM, KEY_WIDTH>(task, first, query, scale).dots(keys.data(), count, scores);
            alignas(64) Lanes highest, totals = {}, sums[VALUE_WIDTH] = {};
            int seen[QUERIES];
            for (int q = 0; q < QUERIES; q++) seen[q] = task.seen(first + q), highest[q] = scores[q];
            for (int t = 0; t < count; t++)
#pragma omp simd
                for (int q = 0; q < QUERIES; q++) {
                    float score = scores[Int(t) * QUERIES + q];
                    highest[q] = (t < seen[q]) & (score > highest[q]) ? score : highest[q];
                }
            for (int start = 0; start < count; start += TILE) {
                int size = std::min(TILE, count - start);
                float* weights = scores + Int(start) * QUERIES;
                alignas(64) Lanes part = {};
                for (int t = 0; t < size; t++)
#pragma omp simd
                    for (int q = 0; q < QUERIES; q++) {
                        float weight = exponential(weights[t * QUERIES + q] - highest[q]);
                        part[q] += weights[t * QUERIES + q] = start + t < seen[q] ? weight : 0;
                    }
                for (int q = 0; q < QUERIES; q++) totals[q] += part[q];
                add_weighted<VALUE_DIM, VALUE_WIDTH>(&values[Int(start) * VALUE_WIDTH], weights, size, sums);
            }
            for (int q = 0; q < QUERIES && first + q < task.queries; q++) {
                softmax[2 * task.query_row(first + q)] = highest[q];
                softmax[2 * task.query_row(first + q) + 1] = totals[q] = 1 / totals[q];
            }
            store<VALUE_DIM>(task, first, sums, totals, output);
        }
    }
}

extern "C" void backward(const Number* query, const Number* key, const Number* value, const int* query_bounds,
                         const int* key_bounds, const Number* output, const float* softmax, const Number* upstream,
                         Number* query_gradient, Number* key_gradient, Number* value_gradient, Int segments, Int heads,
                         Int group, double scale) {
#pragma omp parallel for schedule(dynamic)
    for (Int number = 0; number < segments * heads; number++) {
        Task task(number, query_bounds, key_bounds, heads, group);
        auto keys = gathered<KEY_DIM, KEY_WIDTH>(task, key);
        auto values = gathered<VALUE_DIM, VALUE_WIDTH>(task, value);
        std::vector<float> key_sums(keys.size()), value_sums(values.size());
        for (Int first = 0; first < task.queries; first += QUERIES) {
            Block<KEY_DIM, KEY_WIDTH> queries(task, first, query, scale);
            Block<VALUE_DIM, VALUE_WIDTH> upstreams(task, first, upstream, 1);
            alignas(64) Lanes highest = {}, shares = {}, means = {}, scales, sums[KEY_WIDTH] = {};
            int seen[QUERIES] = {};
            for (int q = 0; q < QUERIES && first + q < task.queries; q++) {
                Int row = task.query_row(first + q);
                float mean = 0;  // of the slopes, by their weights
#pragma omp simd reduction(+ : mean)
                for (int d = 0; d < VALUE_DIM; d++) mean += upstreams.rows[q][d] * widened(output[row * VALUE_DIM + d]);
                means[q] = mean;
                highest[q] = softmax[2 * row];
                shares[q] = softmax[2 * row + 1];
                scales[q] = scale;
                seen[q] = task.seen(first + q);
            }
            int count = task.seen(first + QUERIES - 1);
            for (int start = 0; start < count; start += TILE) {
                int size = rounded_up(std::min(TILE, count - start), ROWS);
                alignas(64) Lanes weights[TILE], slopes[TILE];
                queries.dots(&keys[Int(start) * KEY_WIDTH], size, *weights);
                upstreams.dots(&values[Int(start) * VALUE_WIDTH], size, *slopes);
                for (int t = 0; t < size; t++)
#pragma omp simd
                    for (int q = 0; q < QUERIES; q++) {
                        float weight = exponential(weights[t][q] - highest[q]) * shares[q];
                        // Less than that adds nothing to a sum, and would lead to slow subnormal numbers.
                        weights[t][q] = weight = (start + t >= seen[q]) | (weight < 0x1p-60f) ? 0 : weight;
                        slopes[t][q] = weight * (slopes[t][q] - means[q]);
                    }
                upstreams.spread(*weights, size, &value_sums[Int(start) * VALUE_WIDTH]);
                queries.spread(*slopes, size, &key_sums[Int(start) * KEY_WIDTH]);
                add_weighted<KEY_DIM, KEY_WIDTH>(&keys[Int(start) * KEY_WIDTH], *slopes, size, sums);
            }
            store<KEY_DIM>(task, first, sums, scales, query_gradient);
        }
        for (Int t = 0; t < task.keys; t++) {
            Int row = task.key_row(t);
            for (int d = 0; d < KEY_DIM; d++) key_gradient[row * KEY_DIM + d] = rounded(key_sums[t * KEY_WIDTH + d]);
            for (int d = 0; d < VALUE_DIM; d++)
                value_gradient[row * VALUE_DIM + d] = rounded(value_sums[t * VALUE_WIDTH + d]);
        }
    }
}
