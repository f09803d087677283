/* Numbers to text and back, exactly. A float gets the shortest digits that read back the same, by Giulietti's
 * Schubfach method. Text is read by Clinger's shortcut, or else by Eisel and Lemire's. */
#include <math.h>
#include <stdio.h>

#include "numbers.h"

/* The first 128 bits of each power of ten, low half first. library.py computes them. */
enum { LEAST_POWER = -324, MOST_POWER = 324 };
EXPORT u64 powers_of_ten[MOST_POWER - LEAST_POWER + 1][2];

INLINE u128 power_of_ten(i64 exponent) {
    const u64 *halves = powers_of_ten[exponent - LEAST_POWER];
    return (u128)halves[1] << 64 | halves[0];
}

INLINE i64 log2_of_power(i64 exponent) { return exponent * 1741647 >> 19; }

/* The top 128 bits of the product. */
INLINE u128 scaled(u128 power, u64 value) { return (power >> 64) * value + ((u128)(u64)power * value >> 64); }

/* A byte for each digit of a value below 10^8. All its parts are divided at once, by 100 and then by 10. */
INLINE u64 eight_digits(u64 value) {
    u64 fours = value / 10000 | value % 10000 << 32;
    u64 hundreds = fours * 10486 >> 20 & 0x7F0000007F;
    u64 twos = hundreds | (fours - 100 * hundreds) << 16;
    u64 tens = twos * 103 >> 10 & 0x000F000F000F000F;
    return tens | (twos - 10 * tens) << 8;
}

INLINE u8 *write_digits(u8 *out, u64 digits, int count) {
    digits |= ZERO_DIGITS;
    memcpy(out, &digits, 8);
    return out + count;
}

INLINE u8 *write_short(u8 *out, u64 value) {
    if (value < 10) return write_digits(out, value, 1);
    u64 digits = eight_digits(value);
    int zeros = lowest_bit(digits) / 8;
    return write_digits(out, digits >> 8 * zeros, 8 - zeros);
}

u8 *write_unsigned(u8 *out, u64 value) {
    if (value < 100000000) return write_short(out, value);
    return write_digits(write_unsigned(out, value / 100000000), eight_digits(value % 100000000), 8);
}

INLINE u64 rounded_to_odd(u128 power, u64 value) {
    u128 product = scaled(power, value);
    return (u64)(product >> 64) | ((u64)product > 1);
}

/* The shortest digits, times 10^*exponent, that lie nearer to significand * 2^power than to its neighbours. */
INLINE u64 shortest(u64 significand, i64 power, bool is_lopsided, i64 *exponent) {
    *exponent = (power * 1262611 - (is_lopsided ? 524031 : 0)) >> 22;
    u128 scale = power_of_ten(-*exponent) + 1;
    i64 shift = power + log2_of_power(-*exponent) + 1, is_odd = significand & 1;
    /* The value and its bounds, in quarters of the last digit. */
    u64 low = rounded_to_odd(scale, (4 * significand - 2 + is_lopsided) << shift) + is_odd;
    u64 middle = rounded_to_odd(scale, 4 * significand << shift);
    u64 high = rounded_to_odd(scale, (4 * significand + 2) << shift) - is_odd;
    u64 digits = middle / 4, tens = digits / 10 * 10;
    bool below = low <= 4 * tens, above = 4 * tens + 40 <= high;
    if (digits >= 10 && below != above) return tens + 10 * above;
    below = low <= 4 * digits, above = 4 * digits + 4 <= high;
    return digits + (below != above ? above : middle + (digits & 1) > 4 * digits + 2);
}

/* As orjson does: in full if the first digit's exponent is from `least` to `most`, and never without a point or an e. */
INLINE u8 *write_float(u8 *out, u64 bits, int fraction_bits, int bias, int least, int most) {
    u64 one = (u64)1 << fraction_bits, fraction = bits & (one - 1);
    i64 biased = bits >> fraction_bits, exponent;
    if (!bits) return (u8 *)memcpy(out, "0.0", 3) + 3;
    u64 value = shortest(biased ? fraction | one : fraction, (biased ? biased : 1) - bias - fraction_bits,
                         !fraction && biased > 1, &exponent);
    u8 digits[PADDING];
    memset(digits, '0', sizeof digits);
    i64 count = write_unsigned(digits, value) - digits, point = count + exponent;
    while (digits[count - 1] == '0') count--;
    bool in_full = point > least && point <= most + 1;
    if (in_full && point <= 0) {
        memcpy(out, "0.000000", 8);
        return (u8 *)memcpy(out + 2 - point, digits, 24) + count;
    }
    i64 whole = in_full ? point : 1;
    memcpy(out, digits, 16);
    out[whole] = '.';
    memcpy(out + whole + 1, digits + whole, 16);
    if (in_full) return out + 1 + (count > whole ? count : whole + 1);
    out += count + (count > 1);
    *out++ = 'e';
    *out++ = point > 0 ? '+' : '-';
    return write_short(out, llabs(point - 1));
}

u8 *write_double(u8 *out, double value) {
    *out = '-';
    out += !!signbit(value);
    value = fabs(value);
    /* No two numerals of 15 digits are the same double, so if this one reads back the same, it is the shortest. */
    if (value >= 1e-5 && value < 1e7) {
        i64 units = (i64)(value * 1e8 + 0.5);
        if ((double)units / 1e8 == value) {
            u64 decimals = eight_digits((u64)units % 100000000);
            out = write_short(out, (u64)units / 100000000);
            *out++ = '.';
            return write_digits(out, decimals, 8 - __builtin_clzll(decimals | 1) / 8);
        }
    }
    u64 bits;
    memcpy(&bits, &value, 8);
    return write_float(out, bits, 52, 1023, -5, 15);
}

u8 *write_single(u8 *out, float value) {
    u32 bits;
    memcpy(&bits, &value, 4);
    *out = '-';
    return write_float(out + (bits >> 31), bits & 0x7FFFFFFF, 23, 127, -6, 12);
}

/* strtod is always right but slow. It is given no decimal mark, since that depends on the locale. */
static bool convert_slowly(Span numeral, i64 exponent, double *size) {
    char text[128], *out = text;
    if (numeral.size > 100) return false;
    for (const u8 *at = numeral.at, *end = at + numeral.size; at < end && (*at | ' ') != 'e'; at++)
        if (is_digit(*at)) *out++ = *at;
    snprintf(out, 16, "e%d", (int)exponent);
    *size = strtod(text, NULL);
    return isfinite(*size) && (*size > 0 || text[strspn(text, "0")] == 'e');
}

static bool convert_by_powers(u64 digits, i64 exponent, double *size) {
    if (!digits || exponent < -290 || exponent > 280) return false;
    int zeros = __builtin_clzll(digits);
    u128 product = scaled(power_of_ten(exponent), digits << zeros);
    int dropped = 74 + (int)(product >> 127);
    /* The true product is less than 2 above this one, which matters only at the halfway point. */
    u128 half = (u128)1 << (dropped - 1), rest = product & (2 * half - 1);
    if (half - rest <= 2) return false;
    u64 biased = log2_of_power(exponent) + dropped - zeros - 63 + 52 + 1023;
    u64 bits = ((biased - 1) << 52) + (u64)(product >> dropped) + (rest > half);
    memcpy(size, &bits, 8);
    return true;
}

double long_numeral_size(Span text, u64 digits, i64 digit_count, i64 exponent) {
    double size;
    return (digit_count <= 19 && convert_by_powers(digits, exponent, &size)) || convert_slowly(text, exponent, &size) ? size : -1;
}
