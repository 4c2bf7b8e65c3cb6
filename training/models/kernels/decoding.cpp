// The attention of a decoding pass, in fp32. It is compiled for a GROUP, a KEY_DIM and a VALUE_DIM.

#include <vector>

#include "numbers.h"

// ROWS rows of `left` times VECTORS * LANES columns of `right`, summed in registers.
template <int ROWS, int VECTORS>
static inline void multiply(const float* left, Int left_stride, const float* right, Int right_stride, Int depth,
                            float* output, Int output_stride) {
    Vector sums[ROWS][VECTORS] = {};
    for (Int k = 0; k < depth; k++)
#pragma GCC unroll 16
        for (int row = 0; row < ROWS; row++)
#pragma GCC unroll 16
            for (int v = 0; v < VECTORS; v++)
                sums[row][v] += left[row * left_stride + k] * ((const Vector*)(right + k * right_stride))[v];
    for (int row = 0; row < ROWS; row++)
        for (int v = 0; v < VECTORS; v++) ((Vector*)(output + row * output_stride))[v] = sums[row][v];
}

// Turns scores into a softmax's numerators, and returns their sum.
static inline float exponentiate(float* scores, Int count) {
    float highest = scores[0];
#pragma omp simd reduction(max : highest)
    for (Int t = 0; t < count; t++) highest = scores[t] > highest ? scores[t] : highest;
    float total = 0;
#pragma omp simd reduction(+ : total)
    for (Int t = 0; t < count; t++) total += scores[t] = exponential(scores[t] - highest);
    return total;
}

// Whole prompts, which lie end to end between their `bounds`. A token attends from its entry of `firsts` up to itself.
extern "C" void attend_prompts(const Number* query, const Number* key, const Number* value, const Int* bounds,
                               const Int* firsts, Number* output, Int query_stride, Int key_stride, Int value_stride,
                               Int prompts, Int heads, double scale) {
    const int TOKENS = LANES == 16 ? 8 : 4;  // as many as there are registers for
    const int COLUMNS = 2 * LANES;
    const int WIDTH = (VALUE_DIM + COLUMNS - 1) / COLUMNS * COLUMNS;
#pragma omp parallel for schedule(dynamic)
    for (Int task = 0; task < prompts * heads; task++) {
        Int head = task % heads;
        Int start = bounds[task / heads];
        Int length = bounds[task / heads + 1] - start;
        Int padded = rounded_up(length, COLUMNS);
        // The keys in blocks of COLUMNS, each transposed.
        std::vector<float> keys(padded * KEY_DIM), values(length * WIDTH), scores(TOKENS * padded);
        for (Int t = 0; t < length; t++) {
            float* column = &keys[(t - t % COLUMNS) * KEY_DIM + t % COLUMNS];
            for (int d = 0; d < KEY_DIM; d++)
                column[d * COLUMNS] = widened(key[(start + t) * key_stride + head * KEY_DIM + d]) * float(scale);
            for (int d = 0; d < VALUE_DIM; d++)
                values[t * WIDTH + d] = widened(value[(start + t) * value_stride + head * VALUE_DIM + d]);
        }
        float queries[TOKENS][KEY_DIM] = {}, totals[TOKENS], sums[TOKENS][WIDTH];
        for (Int begin = 0; begin < length; begin += TOKENS)
            for (Int own = head * GROUP; own < (head + 1) * GROUP; own++) {
                Int end = begin + TOKENS < length ? begin + TOKENS : length;
                Int from = firsts[start + begin];
                for (Int t = begin; t < end; t++)
                    for (int d = 0; d < KEY_DIM; d++)
                        queries[t - begin][d] = widened(query[(start + t) * query_stride + own * KEY_DIM + d]);
                for (Int t = from - from % COLUMNS; t < end; t += COLUMNS)
                    multiply<TOKENS, 2>(*queries, KEY_DIM, &keys[t * KEY_DIM], COLUMNS, KEY_DIM, &scores[t], padded);
                for (Int t = begin; t < end; t++) {
                    float* row = &scores[(t - begin) * padded];
                    Int first = firsts[start + t];
                    totals[t - begin] = exponentiate(row + first, t + 1 - first);
                    for (Int unseen = from; unseen < first; unseen++) row[unseen] = 0;
                    for (Int unseen = t + 1; unseen < end; unseen++) row[unseen] = 0;
                }
                for (int d = 0; d < WIDTH; d += COLUMNS)
                    multiply<TOKENS, 2>(&scores[from], padded, &values[from * WIDTH + d], WIDTH, end - from, *sums + d,
                                        WIDTH);
                for (Int t = begin; t < end; t++) {
                    Number* result = output + ((start + t) * heads * GROUP + own) * VALUE_DIM;
                    for (int d = 0; d < VALUE_DIM; d++) result[d] = rounded(sums[t - begin][d] / totals[t - begin]);
                }
            }
    }
}

// One new token for each slot. Its key and value enter the cache, and it attends from `firsts` up to `positions`.
// The GROUP query heads that share a key head read it together.
extern "C" void attend(const Number* query, const Number* key, const Number* value, Number* keys, Number* values,
                       const Int* firsts, const Int* positions, Number* output, Int query_stride,
                       Int key_stride, Int value_stride, Int slots, Int heads, Int capacity, double scale) {
#pragma omp parallel for schedule(dynamic)
    for (Int task = 0; task < slots * heads; task++) {
        Int slot = task / heads;
        Int head = task % heads;
        Int last = positions[slot] - firsts[slot];
        Number* seen_keys = keys + (task * capacity + firsts[slot]) * KEY_DIM;
        Number* seen_values = values + (task * capacity + firsts[slot]) * VALUE_DIM;
        __builtin_memcpy(seen_keys + last * KEY_DIM, key + slot * key_stride + head * KEY_DIM, KEY_DIM * sizeof *key);
        __builtin_memcpy(seen_values + last * VALUE_DIM, value + slot * value_stride + head * VALUE_DIM,
                         VALUE_DIM * sizeof *value);

        float queries[GROUP * KEY_DIM];
        for (int i = 0; i < GROUP * KEY_DIM; i++)
            queries[i] = widened(query[slot * query_stride + head * GROUP * KEY_DIM + i]) * float(scale);
        std::vector<float> scores(GROUP * (last + 1));
        for (Int t = 0; t <= last; t++) {
            // The values are fetched meanwhile, as one stream alone leaves the memory idle.
            for (int d = 0; d < VALUE_DIM; d += 64 / sizeof(Number))
                __builtin_prefetch(seen_values + t * VALUE_DIM + d);
            for (int g = 0; g < GROUP; g++) {
                float dot = 0;
#pragma omp simd reduction(+ : dot)
                for (int d = 0; d < KEY_DIM; d++) dot += queries[g * KEY_DIM + d] * widened(seen_keys[t * KEY_DIM + d]);
                scores[g * (last + 1) + t] = dot;
            }
        }

        for (int g = 0; g < GROUP; g++) {
            float* weights = &scores[g * (last + 1)];
            float total = exponentiate(weights, last + 1);
            float sums[VALUE_DIM] = {};
            for (Int t = 0; t <= last; t++)
                for (int d = 0; d < VALUE_DIM; d++) sums[d] += weights[t] * widened(seen_values[t * VALUE_DIM + d]);
            for (int d = 0; d < VALUE_DIM; d++) output[(task * GROUP + g) * VALUE_DIM + d] = rounded(sums[d] / total);
        }
    }
}
