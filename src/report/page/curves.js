// The runs, and which charts their fields make.

// In the order shown. A field that is not listed gets a chart after these, under its own name.
const FIGURES = new Map([
  ["loss", { title: "Loss" }],
  ["loss_mean", { title: "Loss, mean between records" }],
  ["accuracy", { title: "Accuracy", format: percent }],
  ["accuracy_norm", { title: "Accuracy, normalised by length", format: percent }],
  ["gold_loss", { title: "Loss of the right choice" }],
  ["perplexity", { title: "Perplexity", log: true }],
  ["token_accuracy", { title: "Token accuracy", format: percent }],
  ["mse", { title: "Mean squared error" }],
  ["reward", { title: "Reward" }],
  ["reward_accuracy", { title: "Reward accuracy", format: percent }],
  ["reward_margin", { title: "Reward margin" }],
  ["reward_chosen", { title: "Reward of chosen answers" }],
  ["reward_rejected", { title: "Reward of rejected answers" }],
  ["sft_loss", { title: "Cross-entropy of chosen answers" }],
  ["cross_entropy", { title: "Cross-entropy" }],
  ["lr", { title: "Learning rate", format: rate, fromZero: true }],
  ["grad_norm", { title: "Gradient norm", log: true }],
  ["expert_load", { title: "Busiest expert's share, against the mean", fromZero: true }],
  ["idle_experts", { title: "Idle experts", fromZero: true }],
  ["kl", { title: "KL divergence" }],
  ["clipped_share", { title: "Clipped share", format: percent, fromZero: true }],
  ["completion_tokens", { title: "Completion tokens", fromZero: true }],
  ["reward_std", { title: "Deviation of the reward", fromZero: true }],
  ["no_signal_share", { title: "Groups without signal", format: percent, fromZero: true }],
  ["truncated_share", { title: "Truncated completions", format: percent, fromZero: true }],
  ["damping", { title: "Damping", log: true }],
  ["rho", { title: "Reduction ratio ρ" }],
  ["predicted_change", { title: "Predicted change" }],
  ["momentum", { title: "Momentum" }],
  ["skipped", { title: "Skipped updates", fromZero: true }],
  ["tokens_per_s", { title: "Tokens per second", fromZero: true, isSpeed: true }],
  ["samples_per_s", { title: "Samples per second", fromZero: true, isSpeed: true }],
  ["mfu", { title: "Model FLOPs utilisation", format: percent, fromZero: true, isSpeed: true }],
  ["step_s", { title: "Time per step", format: seconds, fromZero: true, isSpeed: true }],
]);

// The weights that a figure was taken with.
const WEIGHTS = [
  { suffix: "", label: "weights", hue: 0 },
  { suffix: "_polyak", label: "Polyak average", hue: 1, dash: "5 4" },
];

// Running totals, which serve as the horizontal axis and not as curves.
const COUNTS = ["tokens", "samples"];

function unpackBin([first, mean, last = first, nulls = Number(mean === null), low = mean, lowStep = first, high = mean, highStep = first]) {
  return { first, last, mean, nulls, low, lowStep, high, highStep };
}

const byName = (list) => new Map(list.map((series) => [series.name, { ...series, bins: series.bins.map(unpackBin) }]));

class Run {
  #knownCounts = new Map();

  constructor(data, index) {
    Object.assign(this, data);
    this.style = hue(index);
    this.training = byName(data.training);
    this.evaluation = new Map(data.evaluation.map((set) => [set.name, byName(set.fields)]));
    this.spans = byName(data.spans);
    this.resumedAt = [...new Set(data.launches.map(({ step }) => step))].filter((step) => step > 0);
    for (const name of COUNTS) {
      const bins = this.training.get(name)?.bins.filter(({ high }) => high > 0) ?? [];
      if (bins.length > 0) this.#knownCounts.set(name, [{ highStep: 0, high: 0 }, ...bins]);
    }
  }

  hasCount(name) {
    return this.#knownCounts.has(name);
  }

  // Interpolated, since an evaluation or the middle of a bin need not have a step record.
  countAt(name, step) {
    const known = this.#knownCounts.get(name);
    let [before, after] = [0, known.length - 1];
    while (after - before > 1) {
      const middle = (before + after) >> 1;
      if (known[middle].highStep < step) before = middle;
      else after = middle;
    }
    const [from, to] = [known[before], known[after]];
    return from.high + ((to.high - from.high) * (step - from.highStep)) / (to.highStep - from.highStep || 1);
  }
}

function figureOf(field) {
  const { suffix } = WEIGHTS.findLast((weights) => field.endsWith(weights.suffix));
  return field.slice(0, field.length - suffix.length);
}

// One chart for each figure in the fields that `fieldsOf` takes from a run. Colour tells runs apart if there are
// several, and else the weights.
function figureCharts(runs, fieldsOf, { set = "", isEvaluation = false } = {}) {
  const present = new Set(runs.flatMap((run) => [...(fieldsOf(run)?.keys() ?? [])].map(figureOf)));
  const figures = [...new Set([...FIGURES.keys(), ...present])].filter((name) => present.has(name) && !COUNTS.includes(name));
  const alone = runs.length === 1;

  return figures.map((figure) => {
    const { title = figure, ...options } = FIGURES.get(figure) ?? {};
    const kinds = WEIGHTS.filter(({ suffix }) => runs.some((run) => fieldsOf(run)?.has(figure + suffix)));
    const legend = kinds.map((kind) => ({ ...kind, marked: isEvaluation, style: alone ? hue(kind.hue) : "--hue: var(--muted)" }));
    const lines = runs.flatMap((run) => legend.flatMap((key) => {
      const series = fieldsOf(run)?.get(figure + key.suffix);
      if (!series) return [];
      const label = [!alone && run.name, key.suffix && key.label].filter(Boolean).join(" · ") || title;
      return { ...key, run, label, bins: series.bins, style: alone ? key.style : run.style };
    }));
    const subtitle = isEvaluation ? ["evaluation", set].filter(Boolean).join(" · ") : figure === "loss" ? "training" : "";
    return { ...options, figure, title, subtitle, lines, legend };
  });
}

function curveCharts(runs) {
  const sets = new Set(runs.flatMap((run) => [...run.evaluation.keys()]));
  const training = figureCharts(runs, (run) => run.training);
  const evaluation = [...sets].flatMap((set) => figureCharts(runs, (run) => run.evaluation.get(set), { set, isEvaluation: true }));
  // The first of each kind lead the page, side by side.
  const lead = [training.find(({ figure }) => figure === "loss") ?? training[0], evaluation[0]].filter(Boolean);
  const others = (charts) => charts.filter((chart) => !lead.includes(chart));
  return {
    lead,
    evaluation: others(evaluation),
    training: others(training).filter((chart) => !chart.isSpeed),
    speed: others(training).filter((chart) => chart.isSpeed),
  };
}

