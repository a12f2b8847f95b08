// Where a run's time goes: a table of averages beside a chart over the run.

const SPAN_ORDER = ["forward", "backward", "optimizer", "reduction", "data", "polyak", "curvature", "rollout", "reward", "reference"];

// A span has the same colour in every run.
function orderedSpans(run) {
  const names = [...new Set([...SPAN_ORDER, ...run.spans.keys()])].filter((name) => name !== "other");
  return [...names, "other"].flatMap((name, index) => {
    const span = run.spans.get(name);
    return span ? { ...span, style: span.within_step && name !== "other" ? hue(index) : "--hue: var(--muted)" } : [];
  });
}

function spanTable(run, spans) {
  // Every step with spans has "other". A span that a step lacks took no time in it.
  const steps = run.spans.get("other").count;
  const within = spans.filter((span) => span.within_step);
  const total = within.reduce((sum, span) => sum + span.sum, 0) || 1;
  const slowest = (span, count) => (span.name === "other" ? NO_VALUE : seconds(span.slowest_sum / count));

  const rows = within.map((span) => [
    keyed(html("span", { class: "dot", style: span.style }), span.name),
    `${((100 * span.sum) / total).toFixed(1)}%`,
    seconds(span.sum / steps),
    slowest(span, steps),
  ]);
  const between = spans.filter((span) => !span.within_step).map((span) => [
    html("span", { class: "muted" }, `${span.name}, each of ${whole(span.count)}`),
    html("span", { class: "muted" }, "between steps"),
    seconds(span.sum / span.count),
    slowest(span, span.count),
  ]);
  const bar = within.map((span) => html("span", { style: `${span.style}; flex: ${span.sum / total}`, title: span.name }));
  return html("section", { class: "card scrolls" },
    html("header", {}, html("h3", {}, "An average step", html("span", { class: "muted" }, ` · ${run.name}`))),
    html("div", { class: "bar" }, bar),
    table(["Span", "Share", "Mean of ranks", "Slowest rank"], [...rows, ...between]));
}

function spanCards(view, run) {
  const spans = orderedSpans(run);
  const lines = spans.filter((span) => span.within_step).map(({ name, bins, style }) => ({ run, bins, style, label: name }));
  const chart = new Chart(view, { title: "Time per span", subtitle: run.name, lines, legend: lines, format: seconds, fromZero: true });
  return [spanTable(run, spans), chart.card];
}

