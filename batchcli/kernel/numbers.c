/* Converts numbers to text and back, exactly. A float is written with the fewest digits that read back the same, by
 * Giulietti's Schubfach method. Text is read by Clinger's shortcut, or else by the method of Eisel and Lemire. */
#include <math.h>
#include <stdio.h>

#include "numbers.h"

enum { LEAST_POWER = -324, MOST_POWER = 324, TEN_TO_THE_8 = 100000000 };

/* The first 128 bits of each power of ten, low half first. library.py fills this in. */
EXPORT u64 powers_of_ten[MOST_POWER - LEAST_POWER + 1][2];

/* The layout of a type of float, and the decimal exponents at which orjson writes it without an exponent. */
typedef struct {
    int fraction_bits;
    int bias;
    int least_plain_exponent;
    int most_plain_exponent;
} FloatType;

static const FloatType DOUBLE_TYPE = {52, 1023, -5, 15};
static const FloatType SINGLE_TYPE = {23, 127, -6, 12};

INLINE u128 power_of_ten(i64 exponent) {
    const u64 *halves = powers_of_ten[exponent - LEAST_POWER];
    return (u128)halves[1] << 64 | halves[0];
}

/* Returns log2(10^exponent), rounded down. */
INLINE i64 log2_of_power(i64 exponent) { return (exponent * 1741647) >> 19; }

/* Returns the top 128 bits of a product of 192. */
INLINE u128 multiply_high(u128 power, u64 value) {
    u128 high_product = (power >> 64) * value;
    u128 low_product = (u128)(u64)power * value;
    return high_product + (low_product >> 64);
}

/* Returns the eight digits of a value below 10^8, one in each byte, with the first digit in the lowest byte. */
INLINE u64 split_eight_digits(u64 value) {
    /* Each step divides all the parts at once, by a multiplication and a shift: first by 100, and then by 10. */
    u64 fours = (value / 10000) | (value % 10000) << 32;
    u64 hundreds = ((fours * 10486) >> 20) & 0x7F0000007F;
    u64 twos = hundreds | (fours - 100 * hundreds) << 16;
    u64 tens = ((twos * 103) >> 10) & 0x000F000F000F000F;
    return tens | (twos - 10 * tens) << 8;
}

/* Writes the first `count` of the digits from `split_eight_digits`. */
INLINE u8 *write_digits(u8 *out, u64 digits, int count) {
    u64 characters = digits | ZERO_DIGITS;
    memcpy(out, &characters, 8);
    return out + count;
}

/* Writes a value below 10^8. */
INLINE u8 *write_small(u8 *out, u64 value) {
    if (value < 10) return write_digits(out, value, 1);
    u64 digits = split_eight_digits(value);
    int leading_zeros = lowest_bit(digits) / 8;
    return write_digits(out, digits >> (8 * leading_zeros), 8 - leading_zeros);
}

u8 *write_unsigned(u8 *out, u64 value) {
    if (value < TEN_TO_THE_8) return write_small(out, value);
    out = write_unsigned(out, value / TEN_TO_THE_8);
    return write_digits(out, split_eight_digits(value % TEN_TO_THE_8), 8);
}

/* Returns the top 64 bits of a product, made odd if the bits below them are not zero. */
INLINE u64 multiply_rounding_to_odd(u128 power, u64 value) {
    u128 product = multiply_high(power, value);
    return (u64)(product >> 64) | ((u64)product > 1);
}

/* Returns the fewest digits that, times 10^*exponent, are nearer to significand * 2^power than to the floats beside
 * it. `is_lopsided` says that the float below is twice as near as the float above, as at a power of two. */
INLINE u64 find_shortest_digits(u64 significand, i64 power, bool is_lopsided, i64 *exponent) {
    /* This is log10(2^power), or log10(3/4 * 2^power), rounded down. */
    *exponent = (power * 1262611 - (is_lopsided ? 524031 : 0)) >> 22;
    u128 scale = power_of_ten(-*exponent) + 1;
    i64 shift = power + log2_of_power(-*exponent) + 1;

    /* These are the value and its bounds, in quarters of the last digit. A tie reads back as the even float. */
    i64 is_odd = significand & 1;
    u64 low = multiply_rounding_to_odd(scale, (4 * significand - 2 + is_lopsided) << shift) + is_odd;
    u64 middle = multiply_rounding_to_odd(scale, (4 * significand) << shift);
    u64 high = multiply_rounding_to_odd(scale, (4 * significand + 2) << shift) - is_odd;

    /* A multiple of ten within the bounds saves a digit. */
    u64 digits = middle / 4;
    u64 tens = digits / 10 * 10;
    bool fits_lower_ten = low <= 4 * tens;
    bool fits_upper_ten = 4 * (tens + 10) <= high;
    if (digits >= 10 && fits_lower_ten != fits_upper_ten) return tens + 10 * fits_upper_ten;

    bool fits_lower = low <= 4 * digits;
    bool fits_upper = 4 * (digits + 1) <= high;
    if (fits_lower != fits_upper) return digits + fits_upper;
    /* Both fit, so the nearer is taken, or the even one in a tie. */
    bool is_upper_nearer = middle + (digits & 1) > 4 * digits + 2;
    return digits + is_upper_nearer;
}

/* Writes the float with these bits, which have no sign, as orjson does. The text always has a point or an exponent. */
INLINE u8 *write_float(u8 *out, u64 bits, FloatType type) {
    if (bits == 0) {
        memcpy(out, "0.0", 3);
        return out + 3;
    }
    u64 hidden_bit = (u64)1 << type.fraction_bits;
    u64 fraction = bits & (hidden_bit - 1);
    i64 biased_power = bits >> type.fraction_bits;
    bool is_subnormal = biased_power == 0;
    u64 significand = is_subnormal ? fraction : fraction | hidden_bit;
    i64 power = (is_subnormal ? 1 : biased_power) - type.bias - type.fraction_bits;
    i64 exponent;
    u64 shortest = find_shortest_digits(significand, power, fraction == 0 && biased_power > 1, &exponent);

    u8 digits[PADDING];
    memset(digits, '0', sizeof digits);
    i64 count = write_unsigned(digits, shortest) - digits;
    i64 point = count + exponent; /* how many of the digits come before the decimal point */
    while (digits[count - 1] == '0') count--;

    bool is_plain = point - 1 >= type.least_plain_exponent && point - 1 <= type.most_plain_exponent;
    if (is_plain && point <= 0) {
        memcpy(out, "0.000000", 8);
        out += 2 - point;
        memcpy(out, digits, 24);
        return out + count;
    }
    i64 whole_count = is_plain ? point : 1;
    memcpy(out, digits, 16);
    out[whole_count] = '.';
    memcpy(out + whole_count + 1, digits + whole_count, 16);
    if (is_plain) return out + 1 + (count > whole_count ? count : whole_count + 1);
    /* A single digit before an exponent has no point. */
    out += count + (count > 1);
    *out++ = 'e';
    *out++ = point > 0 ? '+' : '-';
    return write_small(out, llabs(point - 1));
}

u8 *write_double(u8 *out, double value) {
    /* The sign is always written, and is overwritten unless it is needed. That saves a branch. */
    *out = '-';
    out += signbit(value) != 0;
    value = fabs(value);
    /* No two numerals of 15 digits are the same double. So if one with eight decimals reads back the same, it is the
     * shortest, once its last zeros are dropped. */
    if (value >= 1e-5 && value < 1e7) {
        i64 units = (i64)(value * 1e8 + 0.5);
        if ((double)units / 1e8 == value) {
            u64 decimals = split_eight_digits((u64)units % TEN_TO_THE_8);
            int trailing_zeros = __builtin_clzll(decimals | 1) / 8;
            out = write_small(out, (u64)units / TEN_TO_THE_8);
            *out++ = '.';
            return write_digits(out, decimals, 8 - trailing_zeros);
        }
    }
    u64 bits;
    memcpy(&bits, &value, 8);
    return write_float(out, bits, DOUBLE_TYPE);
}

u8 *write_single(u8 *out, float value) {
    u32 bits;
    memcpy(&bits, &value, 4);
    *out = '-';
    out += bits >> 31;
    return write_float(out, bits & 0x7FFFFFFF, SINGLE_TYPE);
}

/* Converts with strtod, which is always right but slow. Returns false on overflow, underflow or a very long text. */
static bool convert_with_strtod(Span numeral, i64 exponent, double *magnitude) {
    if (numeral.size > 100) return false;
    /* The text gets only the digits and an exponent, since strtod takes its decimal mark from the locale. */
    char text[128];
    char *out = text;
    for (i64 index = 0; index < numeral.size && lower_case(numeral.at[index]) != 'e'; index++) {
        if (is_digit(numeral.at[index])) *out++ = numeral.at[index];
    }
    snprintf(out, 16, "e%d", (int)exponent);
    *magnitude = strtod(text, NULL);
    bool has_only_zeros = text[strspn(text, "0")] == 'e';
    return isfinite(*magnitude) && (*magnitude > 0 || has_only_zeros);
}

/* Converts digits * 10^exponent with the table of powers. Returns false where 128 bits can't settle the rounding. */
static bool convert_with_powers(u64 digits, i64 exponent, double *magnitude) {
    if (digits == 0 || exponent < -290 || exponent > 280) return false;
    int leading_zeros = __builtin_clzll(digits);
    u128 product = multiply_high(power_of_ten(exponent), digits << leading_zeros);
    /* The product has 127 or 128 bits, of which a double keeps 53. */
    int dropped_bits = 74 + (int)(product >> 127);
    u128 half = (u128)1 << (dropped_bits - 1);
    u128 remainder = product & (2 * half - 1);
    /* The true product is less than 2 above this one, which matters only just below the halfway point. */
    if (half - remainder <= 2) return false;
    u64 significand = (u64)(product >> dropped_bits) + (remainder > half);
    u64 biased_power = log2_of_power(exponent) + dropped_bits - leading_zeros - 63 + 52 + DOUBLE_TYPE.bias;
    /* The significand's hidden bit adds 1 to the power. */
    u64 bits = ((biased_power - 1) << 52) + significand;
    memcpy(magnitude, &bits, 8);
    return true;
}

double convert_long_numeral(Span text, u64 digits, i64 digit_count, i64 exponent) {
    double magnitude;
    if (digit_count <= MOST_HELD_DIGITS && convert_with_powers(digits, exponent, &magnitude)) return magnitude;
    if (convert_with_strtod(text, exponent, &magnitude)) return magnitude;
    return -1;
}
