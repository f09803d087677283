/* Numbers to text and back. What most numerals need is here, so that it is inlined. */
#pragma once

#include "kernel.h"

static const u64 ZERO_DIGITS = 0x3030303030303030;

typedef struct { u64 digits; i64 digit_count, exponent; bool negative, is_whole; Span text; } Numeral;

/* A writer may touch PADDING bytes, and returns where its text ends. A float is finite. */
u8 *write_unsigned(u8 *out, u64 value);
u8 *write_double(u8 *out, double value);
u8 *write_single(u8 *out, float value);

/* Its absolute value, or -1 if that is beyond the range of a double or the text is very long. */
double long_numeral_size(Span text, u64 digits, i64 digit_count, i64 exponent);

/* Up to eight digits at a time, which saves a branch for each. More than 19 in all wrap round. */
INLINE const u8 *read_digits(const u8 *at, u64 *value) {
    static const u32 scales[] = {1, 10, 100, 1000, 10000, 100000, 1000000, 10000000, 100000000};
    for (int count = 8; count == 8 && is_digit(*at); at += count) {
        u64 digits;
        memcpy(&digits, at, 8);
        count = lowest_bit(non_digits(at) | 1 << 8);
        digits = (digits ^ ZERO_DIGITS) << 8 * (8 - count);
        digits = (digits * 10 + (digits >> 8)) & 0x00FF00FF00FF00FF;
        digits = (digits * 100 + (digits >> 16)) & 0x0000FFFF0000FFFF;
        *value = *value * scales[count] + (u32)(digits * 10000 + (digits >> 32));
    }
    return at;
}

/* Reads the number that starts here, if it has JSON's syntax. */
INLINE bool read_numeral(const u8 *start, u8 decimal, Numeral *numeral) {
    const u8 *first = start + (*start == '-');
    u64 digits = *first - '0';
    if (digits > 9) return false;
    const u8 *at = read_digits(first + 1, &digits), *whole_end = at;
    i64 is_below_one = *first == '0', count = at - first - is_below_one, exponent = 0;
    if (is_below_one & (count > 0)) return false;
    if (*at == decimal) {
        const u8 *decimals = at + 1;
        if ((at = read_digits(decimals, &digits)) == decimals) return false;
        exponent = decimals - at, count += at - decimals;
        while (count > 19 && is_below_one && *decimals++ == '0') count--;
    }
    if ((*at | ' ') == 'e') {
        bool is_negative = at[1] == '-';
        const u8 *power = at + 1 + (is_negative | (at[1] == '+'));
        u64 size = 0;
        if ((at = read_digits(power, &size)) == power || at - power > 3) return false;
        exponent += is_negative ? -(i64)size : (i64)size;
    }
    *numeral = (Numeral){digits, count, exponent, first > start, at == whole_end, {start, at - start}};
    return true;
}

INLINE bool to_double(const Numeral *numeral, double *value) {
    static const double exact[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,  1e10, 1e11,
                                   1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
    i64 exponent = numeral->exponent, digits = numeral->digits;
    double size;
    /* Where both numbers are exact, one operation rounds rightly. */
    if (numeral->digit_count <= 19 && numeral->digits <= (u64)1 << 53 && llabs(exponent) <= 22)
        size = exponent < 0 ? (double)digits / exact[-exponent] : (double)digits * exact[exponent];
    else if ((size = long_numeral_size(numeral->text, digits, numeral->digit_count, exponent)) < 0)
        return false;
    *value = size * (1 - 2 * numeral->negative);
    return true;
}
