// Writing numbers, and placing them on an axis.

const NO_VALUE = "–";
const rounded = (value, digits) => Number(value.toPrecision(digits));
const whole = (value) => Math.round(value).toLocaleString("en-US");

function plain(value, digits = 5) {
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e15)) return rounded(value, digits).toExponential().replace("e+", "e");
  const [unit, suffix] = [[1e12, "T"], [1e9, "B"], [1e6, "M"], [1e3, "k"]].find(([unit]) => size >= unit) ?? [1, ""];
  return rounded(value / unit, digits) + suffix;
}

function rate(value, digits = 4) {
  return value === 0 ? "0" : rounded(value, digits).toExponential().replace("e+", "e");
}

function percent(value, digits = 4) {
  return `${rounded(100 * value, digits)}%`;
}

function seconds(value, digits = 3) {
  if (value === 0) return "0";
  const [unit, suffix] = value >= 1 ? [1, "s"] : value >= 1e-3 ? [1e-3, "ms"] : [1e-6, "µs"];
  return `${rounded(value / unit, digits)} ${suffix}`;
}

// About `count` round numbers between `low` and `high`.
function linearTicks(low, high, count, smallestGap = 0) {
  const rough = Math.max((high - low) / count, smallestGap);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.8);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

function logTicks(low, high, count) {
  if (high < 5 * low) return linearTicks(low, high, count);
  const decades = Math.log10(high) - Math.log10(low);
  const factors = decades < count / 2 ? [1, 2, 5] : [1];
  const ticks = [];
  for (let power = Math.floor(Math.log10(low)); power <= Math.log10(high); power += Math.ceil(decades / (count + 1))) {
    ticks.push(...factors.map((factor) => factor * 10 ** power));
  }
  return ticks.filter((tick) => tick >= low && tick <= high);
}

// Maps the values from `low` to `high` onto the pixels from `start` to `end`.
class Scale {
  constructor(low, high, start, end, log = false) {
    Object.assign(this, { start, end, log });
    [this.from, this.to] = [this.#warp(low), this.#warp(high)];
    // A constant still needs some room to be drawn in.
    if (this.to - this.from <= 1e-9 * Math.abs(this.to)) {
      const room = log ? 0.1 : Math.abs(this.to) / 10 || 1;
      [this.from, this.to] = [this.from - room, this.to + room];
    }
  }

  // Adds room at each end, in shares of the whole.
  widen(before, after) {
    const extent = this.to - this.from;
    [this.from, this.to] = [this.from - before * extent, this.to + after * extent];
    return this;
  }

  // What a logarithm cannot show lies just beyond the start.
  pixel(value) {
    const share = this.log && value <= 0 ? -0.1 : (this.#warp(value) - this.from) / (this.to - this.from);
    return Math.round(100 * (this.start + share * (this.end - this.start))) / 100;
  }

  value(pixel) {
    const warped = this.from + ((pixel - this.start) / (this.end - this.start)) * (this.to - this.from);
    return this.log ? 10 ** warped : warped;
  }

  ticks(count, smallestGap) {
    const [low, high] = [this.value(this.start), this.value(this.end)];
    return this.log ? logTicks(low, high, count) : linearTicks(low, high, count, smallestGap);
  }

  #warp(value) {
    return this.log ? Math.log10(value) : value;
  }
}

