// What the kernels share. build.py compiles them for the CPU at hand, and defines BF16.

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

constexpr Int rounded_up(Int number, Int step) { return (number + step - 1) / step * step; }
