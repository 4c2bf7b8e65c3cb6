// What a block does around its products, each as one trip through memory, and the head's product. All compute in fp32.

#include "numbers.h"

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

// `weight_gradients` gets a row for each `block` of rows, so that their sum does not depend on the threads.
extern "C" void rms_norm_backward(const Number* hidden, const Number* weight, const Number* upstream, Number* gradient,
                                  float* weight_gradients, Int rows, Int width, Int block, double epsilon) {
#pragma omp parallel for
    for (Int first = 0; first < rows; first += block)
        for (Int row = first; row < first + block && row < rows; row++) {
            const Number* own = hidden + row * width;
            const Number* slopes = upstream + row * width;
            float squares = 0, along = 0;
#pragma omp simd reduction(+ : squares, along)
            for (Int i = 0; i < width; i++) {
                squares += widened(own[i]) * widened(own[i]);
                along += widened(own[i]) * widened(slopes[i]) * widened(weight[i]);
            }
            float scale = 1 / __builtin_sqrtf(squares / width + float(epsilon));
            along *= scale * scale / width;
            float* sums = weight_gradients + first / block * width;
#pragma omp simd
            for (Int i = 0; i < width; i++) {
                sums[i] += widened(slopes[i]) * widened(own[i]) * scale;
                float slope = widened(slopes[i]) * widened(weight[i]) - widened(own[i]) * along;
                gradient[row * width + i] = rounded(slope * scale);
            }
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

// SwiGLU. The rows of both factors are `stride` apart.
extern "C" void gate(const Number* gates, const Number* ups, Number* output, Int rows, Int width, Int stride) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (Int row = 0; row < rows; row++)
#pragma omp simd
        for (Int i = 0; i < width; i++) {
            float x = widened(gates[row * stride + i]);
            output[row * width + i] = rounded(x / (1 + exponential(-x)) * widened(ups[row * stride + i]));
        }
}

extern "C" void gate_backward(const Number* gates, const Number* ups, const Number* upstream, Number* gate_gradient,
                              Number* up_gradient, Int count) {
#pragma omp parallel for simd
    for (Int i = 0; i < count; i++) {
        float x = widened(gates[i]);
        float sigmoid = 1 / (1 + exponential(-x));
        float slope = widened(upstream[i]) * sigmoid;
        gate_gradient[i] = rounded(slope * widened(ups[i]) * (1 + x * (1 - sigmoid)));
        up_gradient[i] = rounded(slope * x);
    }
}

extern "C" void add(float* total, const Number* term, Int count) {
#pragma omp parallel for simd
    for (Int i = 0; i < count; i++) total[i] += widened(term[i]);
}
