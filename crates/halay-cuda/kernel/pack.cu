// Packs a batch of tensors into the fusion buffer, or unpacks it, scaling and casting on the way.
// It gives the same bits as halay-kernels. After a change, run scripts/make-ptx.
//
// Each block moves one tile of one segment. Threads share nothing and use no intrinsic, so a host
// compiler can build this file too, and tests run it one thread after another.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

// These mirror src/packing.rs.
const u32 THREADS = 256;
const u32 TILE_BYTES = 16 << 10;
const u32 ENTRIES = 168;
enum Type { F16, BF16, F32, F64, I32 = 8, I64 = 10 };
struct Entry { u64 tensor, fused; u32 bytes, first_tile; };
struct Pass {
    double factor;
    u64 neutral;
    u32 entries, unpacks, tensor_type, wire_type;
};
struct Launch { Pass pass; Entry table[ENTRIES]; };

#define INLINE static __device__ __forceinline__

struct Half { u16 bits; };
struct Brain { u16 bits; };

template <class To, class From> INLINE To reinterpret(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// Rounds to odd, so that rounding again to a shorter type is as good as rounding once.
INLINE float for_rounding(double value) {
    float near = (float)value;
    u32 bits = reinterpret<u32>(near);
    if ((double)near == value || value != value) return near;
    bool overshot = value < 0 ? (double)near < value : (double)near > value;
    return reinterpret<float>((bits - overshot) | 1);
}
INLINE float for_rounding(float value) { return value; }

INLINE float widen(Half value) {
    u32 sign = (u32)(value.bits & 0x8000) << 16, shifted = (u32)(value.bits & 0x7fff) << 13;
    // The product rebiases the exponent, and normalises a subnormal.
    u32 finite = reinterpret<u32>(reinterpret<float>(shifted) * reinterpret<float>(239u << 23));
    return reinterpret<float>(sign | (shifted >= 31u << 23 ? shifted | 0x7f800000 : finite));
}
INLINE float widen(Brain value) { return reinterpret<float>((u32)value.bits << 16); }
INLINE float widen(float value) { return value; }
INLINE double widen(double value) { return value; }

// Each rounds to nearest even.
template <class Wide> INLINE void narrow(Half &to, Wide value) {
    u32 bits = reinterpret<u32>(for_rounding(value)), size = bits & 0x7fffffff;
    u32 normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    // Next to 0.5, a float's last bit is worth a half's least subnormal.
    u32 subnormal = reinterpret<u32>(reinterpret<float>(size) + 0.5f) - 0x3f000000;
    u32 rounded = size >= 143u << 23 ? 0x7c00 : size >= 113u << 23 ? normal : subnormal;
    to.bits = size > 0x7f800000 ? 0x7e00 : (bits >> 16 & 0x8000) | rounded;
}
template <class Wide> INLINE void narrow(Brain &to, Wide value) {
    u32 bits = reinterpret<u32>(for_rounding(value));
    to.bits = (bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
template <class Wide> INLINE void narrow(float &to, Wide value) { to = (float)value; }
template <class Wide> INLINE void narrow(double &to, Wide value) { to = value; }

template <class T> INLINE void scale(T &value, double factor) {
    if (factor != 1.0) narrow(value, (double)widen(value) * factor);
}

struct Copy {
    template <class T> __device__ void operator()(T &to, T from) const { to = from; }
};

struct Encode {
    double factor;
    template <class Wire, class T> __device__ void operator()(Wire &to, T from) const {
        scale(from, factor);
        narrow(to, widen(from));
    }
};

struct Decode {
    double factor;
    template <class T, class Wire> __device__ void operator()(T &to, Wire from) const {
        narrow(to, widen(from));
        scale(to, factor);
    }
};

// The elements that a thread moves with one instruction.
template <class T, u32 N> struct alignas(N * sizeof(T)) Run { T at[N]; };
template <u32 BYTES> struct Word;
template <> struct Word<4> { u32 bits; };
template <> struct alignas(8) Word<8> { u32 low, high; };
template <> struct alignas(16) Word<16> { u32 first, second, third, fourth; };

// One block's share of a tile of `count` elements. All of a thread's loads go before its stores,
// which keeps enough of them in flight to fill the memory bus.
template <class To, class From, class Convert>
INLINE void move(u64 to, u64 from, u32 count, Convert convert) {
    const u32 N = 16 / (sizeof(To) > sizeof(From) ? sizeof(To) : sizeof(From));
    const u32 DEPTH = TILE_BYTES / 16 / THREADS;
    typedef Word<N * sizeof(From)> Source;
    typedef Word<N * sizeof(To)> Target;
    u32 runs = to % sizeof(Target) == 0 && from % sizeof(Source) == 0 ? count / N : 0;

    Source loaded[DEPTH] = {};
#pragma unroll
    for (u32 turn = 0; turn < DEPTH; turn++) {
        u32 run = turn * THREADS + threadIdx.x;
        if (run < runs) loaded[turn] = ((const Source *)from)[run];
    }
    // Shifting, in place of indexing, keeps them in registers with one copy of this loop's body.
#pragma unroll 1
    for (u32 run = threadIdx.x; run < runs; run += THREADS) {
        Run<From, N> source = reinterpret<Run<From, N>>(loaded[0]);
#pragma unroll
        for (u32 turn = 1; turn < DEPTH; turn++) loaded[turn - 1] = loaded[turn];
        Run<To, N> target;
#pragma unroll
        for (u32 lane = 0; lane < N; lane++) convert(target.at[lane], source.at[lane]);
        ((Target *)to)[run] = reinterpret<Target>(target);
    }
#pragma unroll 1
    for (u32 at = runs * N + threadIdx.x; at < count; at += THREADS) {
        convert(((To *)to)[at], ((const From *)from)[at]);
    }
}

// Where a tile lies in its tensor, and how far into its segment that is.
struct Tile { u64 tensor, fused, skipped; u32 bytes; };

template <class T, class Wire> INLINE void cast(const Pass &pass, const Tile &tile) {
    u64 fused = tile.fused + tile.skipped / sizeof(T) * sizeof(Wire);
    u32 count = tile.bytes / sizeof(T);
    if (pass.unpacks) move<T, Wire>(tile.tensor, fused, count, Decode{pass.factor});
    else move<Wire, T>(fused, tile.tensor, count, Encode{pass.factor});
}

// NCCL's minimum and maximum of floats drop NaN, so those travel as integers that sort alike.
template <class Key> INLINE Key flip_negative(Key bits) {
    return bits ^ (bits >> (8 * sizeof(Key) - 1) ? ~(Key)0 >> 1 : 0);
}

template <class T, class Wide, class Key> INLINE void cast_keys(const Pass &pass, const Tile &tile) {
    T *tensor = (T *)tile.tensor;
    Key *keys = (Key *)tile.fused + tile.skipped / sizeof(T), nan = ~(Key)pass.neutral;
    const Wide quiet = reinterpret<float>(0x7fc00000u);
#pragma unroll 1
    for (u32 at = threadIdx.x; at < tile.bytes / sizeof(T); at += THREADS) {
        T element;
        if (pass.unpacks) {
            narrow(element, keys[at] == nan ? quiet : reinterpret<Wide>(flip_negative(keys[at])));
            scale(element, pass.factor);
            tensor[at] = element;
        } else {
            element = tensor[at];
            scale(element, pass.factor);
            Wide value = widen(element);
            keys[at] = value != value ? nan : flip_negative(reinterpret<Key>(value));
        }
    }
}

template <class T> INLINE void cast_long(const Pass &pass, const Tile &tile) {
    if (pass.wire_type == F16) cast<T, Half>(pass, tile);
    else if (pass.wire_type == BF16) cast<T, Brain>(pass, tile);
    else cast<T, T>(pass, tile);
}

INLINE void copy(const Pass &pass, const Tile &tile) {
    u64 fused = tile.fused + tile.skipped;
    u64 to = pass.unpacks ? tile.tensor : fused, from = pass.unpacks ? fused : tile.tensor;
    if ((to | from | tile.bytes) % 4 == 0) move<u32, u32>(to, from, tile.bytes / 4, Copy{});
    else move<u8, u8>(to, from, tile.bytes, Copy{});
}

INLINE u32 float_or_key_bytes(u32 type) {
    return type == F64 || type == I64 ? 8 : type == F32 || type == I32 ? 4 : 2;
}

INLINE void fill(const Pass &pass, const Tile &tile) {
    // Any other type travels as it is, so only the ratio counts.
    u32 own = float_or_key_bytes(pass.tensor_type), wire = float_or_key_bytes(pass.wire_type);
    u8 *to = (u8 *)(tile.fused + tile.skipped * wire / own);
    for (u32 at = threadIdx.x; at < tile.bytes * wire / own; at += THREADS) {
        to[at] = (u8)(pass.neutral >> at % 8 * 8);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) halay_pack(const Launch launch) {
    const Pass pass = launch.pass;
    u32 low = 0, high = pass.entries;
    while (high - low > 1) {
        u32 middle = (low + high) / 2;
        if (launch.table[middle].first_tile <= blockIdx.x) low = middle;
        else high = middle;
    }
    const Entry entry = launch.table[low];
    u32 skipped = (blockIdx.x - entry.first_tile) * TILE_BYTES, left = entry.bytes - skipped;
    const Tile tile = {entry.tensor + skipped, entry.fused, skipped, left < TILE_BYTES ? left : TILE_BYTES};

    if (entry.tensor == 0) {
        if (!pass.unpacks) fill(pass, tile);
    } else if (pass.tensor_type == pass.wire_type && pass.factor == 1.0) copy(pass, tile);
    else if (pass.wire_type == I64) cast_keys<double, double, u64>(pass, tile);
    else if (pass.wire_type == I32) {
        if (pass.tensor_type == F16) cast_keys<Half, float, u32>(pass, tile);
        else if (pass.tensor_type == BF16) cast_keys<Brain, float, u32>(pass, tile);
        else cast_keys<float, float, u32>(pass, tile);
    } else if (pass.tensor_type == F16) cast<Half, Half>(pass, tile);
    else if (pass.tensor_type == BF16) cast<Brain, Brain>(pass, tile);
    else if (pass.tensor_type == F32) cast_long<float>(pass, tile);
    else cast_long<double>(pass, tile);
}
