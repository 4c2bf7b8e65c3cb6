// The parts of a decoding pass around the blocks' products, each as one trip through memory. All compute in fp32.
// native.py compiles this for the CPU at hand. It defines BF16, and for attention GROUP, KEY_DIM and VALUE_DIM.

#include <vector>

using Int = long long;

#if __AVX512F__
const int LANES = 16;
#elif __AVX__
const int LANES = 8;
#else
const int LANES = 4;
#endif
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#if BF16
using Number = unsigned short;

static inline float widened(Number number) { return __builtin_bit_cast(float, unsigned(number) << 16); }

static inline Vector widened(const Number* numbers) {
    typedef unsigned Wide __attribute__((vector_size(4 * LANES)));
    Wide bits;
    for (int i = 0; i < LANES; i++) bits[i] = numbers[i];
    return (Vector)(bits << 16);
}

static inline Number rounded(float number) {
    unsigned bits = __builtin_bit_cast(unsigned, number);
    return number == number ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
}
#else
using Number = float;

static inline float widened(Number number) { return number; }

static inline Vector widened(const Number* numbers) { return *(const Vector*)numbers; }

static inline Number rounded(float number) { return number; }
#endif

static inline float sum(Vector vector) {
    typedef float Four __attribute__((vector_size(16)));
    Four parts[LANES / 4];
    __builtin_memcpy(parts, &vector, sizeof vector);
    for (int i = 1; i < LANES / 4; i++) parts[0] += parts[i];
    return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

// Adds the products of STEP pairs of numbers to the lanes of `sums`.
#if BF16 && __AVX512BF16__
const int STEP = 2 * LANES;

static inline void add_products(Vector& sums, const Number* left, const Number* right) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(*(const Vector*)left), "v"(*(const Vector*)right));
}
#else
const int STEP = LANES;

static inline void add_products(Vector& sums, const Number* left, const Number* right) {
    sums += widened(left) * widened(right);
}
#endif

// Right to an ulp or two between -60 and 60, and level beyond, which keeps slow subnormal numbers away.
// The compiler cannot vectorise the C library's.
static inline float exponential(float x) {
    x = x < -60.f ? -60.f : x;
    x = x > 60.f ? 60.f : x;
    float shifted = x * 1.44269504f + 0x1.8p23f;  // its last bits are now the nearest whole power of 2
    float power = shifted - 0x1.8p23f;
    float r = x - power * 0x1.63p-1f + power * 2.12194440e-4f;  // ln 2 in two parts, the first of them exact
    float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    float series = 1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * tail)));
    return series * __builtin_bit_cast(float, (__builtin_bit_cast(unsigned, shifted) + 127) << 23);
}

#ifdef GROUP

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

static inline Int rounded_up(Int number, Int step) { return (number + step - 1) / step * step; }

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

#else

const Int WORTH_THREADS = 1 << 15;  // numbers

extern "C" void rms_norm(const Number* hidden, const Number* weight, Number* output, Int rows, Int width,
                         double epsilon) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (Int row = 0; row < rows; row++) {
        const Number* own = hidden + row * width;
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (Int i = 0; i < width; i++) squares += widened(own[i]) * widened(own[i]);
        float scale = 1 / __builtin_sqrtf(squares / width + float(epsilon));
        for (Int i = 0; i < width; i++) output[row * width + i] = rounded(widened(own[i]) * scale * widened(weight[i]));
    }
}

// The rotary embedding, in place. The angles are [rows, dim], with two equal halves.
extern "C" void rotate(Number* states, const Number* cos, const Number* sin, Int stride, Int rows, Int heads, Int dim) {
#pragma omp parallel for if (rows * heads * dim > WORTH_THREADS)
    for (Int row = 0; row < rows; row++)
        for (Int head = 0; head < heads; head++) {
            Number* own = states + row * stride + head * dim;
#pragma omp simd
            for (Int i = 0; i < dim / 2; i++) {
                float first = widened(own[i]);
                float second = widened(own[i + dim / 2]);
                own[i] = rounded(first * widened(cos[row * dim + i]) - second * widened(sin[row * dim + i]));
                own[i + dim / 2] = rounded(second * widened(cos[row * dim + i]) + first * widened(sin[row * dim + i]));
            }
        }
}

// The head's product, unrounded, from the weights as they lie. `hidden` is padded to a multiple of four rows,
// and `width` is a multiple of 32.
extern "C" void logits(const Number* hidden, const Number* weight, float* output, Int rows, Int width, Int vocabulary) {
    const int SIDE = LANES == 16 ? 4 : 2;  // only AVX-512 has the registers for more
#pragma omp parallel for
    for (Int block = 0; block < vocabulary; block += SIDE) {
        const Number* words[SIDE];
        for (int w = 0; w < SIDE; w++) words[w] = weight + (block + w < vocabulary ? block + w : block) * width;
        for (Int row = 0; row < rows; row += 4) {
            Vector sums[SIDE][4] = {};
            for (Int k = 0; k < width; k += STEP)
#pragma GCC unroll 16
                for (int w = 0; w < SIDE; w++) {
                    __builtin_prefetch(words[w] + k + 2 * SIDE * width);
#pragma GCC unroll 16
                    for (int r = 0; r < 4; r++) add_products(sums[w][r], words[w] + k, hidden + (row + r) * width + k);
                }
#pragma GCC unroll 16
            for (int i = 0; i < SIDE * 4; i++)
                if (block + i / 4 < vocabulary)
                    output[(row + i % 4) * vocabulary + block + i / 4] = sum(sums[i / 4][i % 4]);
        }
    }
}

// Each row as whole numbers from -`largest` to `largest`, with `offset` added, and its scale.
extern "C" void quantise(const Number* matrix, unsigned char* levels, float* scales, Int rows, Int width, Int largest,
                         Int offset) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (Int row = 0; row < rows; row++) {
        const Number* own = matrix + row * width;
        unsigned char* result = levels + row * width;
        unsigned top = 0;  // magnitudes are ordered as their bits are, and NaN comes last
        for (Int i = 0; i < width; i++) {
            unsigned bits = __builtin_bit_cast(unsigned, widened(own[i])) & 0x7fffffff;
            top = bits > top ? bits : top;
        }
        float highest = __builtin_bit_cast(float, top);
        float scale = scales[row] = (highest < 1e-30f ? 1e-30f : highest) / largest;
        // After this addition a float's last bits are the nearest whole number.
        float shift = 0x1.8p23f + offset;
#pragma omp simd
        for (Int i = 0; i < width; i++) result[i] = __builtin_bit_cast(unsigned, widened(own[i]) / scale + shift);
    }
}

// SwiGLU. Each row of `both` has the gate and then what it gates.
extern "C" void gate(const Number* both, Number* output, Int rows, Int width) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (Int row = 0; row < rows; row++)
#pragma omp simd
        for (Int i = 0; i < width; i++) {
            float x = widened(both[2 * row * width + i]);
            output[row * width + i] = rounded(x / (1 + exponential(-x)) * widened(both[(2 * row + 1) * width + i]));
        }
}

#endif
