// What a run has written: its samples, and its rollouts.

// A card that shows one of a run's `entries` at a time, at first the last.
function steppedCard(run, entries, draw) {
  const body = html("div", { class: "texts" }, draw(entries.at(-1)));
  const onchange = ({ target }) => body.replaceChildren(...[draw(entries[target.selectedIndex])].flat());
  const steps = html("select", { "aria-label": "Step", onchange }, entries.map(({ step }) => html("option", {}, `step ${whole(step)}`)));
  steps.selectedIndex = entries.length - 1;
  const title = html("h3", { style: run.style }, keyed(html("span", { class: "dot" }), run.name));
  return html("section", { class: "card" }, html("header", {}, title, steps), body);
}

const promptText = (prompt) => html("span", { class: "muted" }, prompt);

// A reply has a line of its own, and a continuation follows its prompt.
function sampleCard(run) {
  const draw = ({ prompt, text, is_reply }) => html("p", { class: "written" }, promptText(prompt), is_reply && "\n", text);
  return steppedCard(run, run.samples, draw);
}

function rolloutCard(run) {
  const figure = (value) => (value === null ? NO_VALUE : plain(value, 3));
  const row = ({ text, reward, advantage, is_truncated }) => [
    html("p", { class: "written" }, text, is_truncated && html("span", { class: "muted" }, " [truncated]")),
    figure(reward),
    figure(advantage),
  ];
  const group = ({ prompt, completions }, index) =>
    table([html("p", { class: "written" }, prompt || `Prompt ${index + 1}`), "Reward", "Advantage"], completions.map(row));
  return steppedCard(run, run.rollouts, ({ groups }) => groups.map(group));
}
