// Building the document. Strings only ever become text nodes, so no name from a run can be markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// A style that colours an element and what it holds.
const hue = (index) => `--hue: var(--hue-${index % 10})`;

const tableRow = (cells, tag = "td") => html("tr", {}, cells.map((cell) => html(tag, {}, cell)));

function table(headings, rows) {
  return html("table", {}, html("thead", {}, tableRow(headings, "th")), html("tbody", {}, rows.map((row) => tableRow(row))));
}

const keyed = (key, name) => html("span", { class: "keyed" }, key, html("span", { class: "name", title: name }, name));

// A row of buttons of which one is chosen.
function choice(options, chosen, onChoose) {
  const buttons = options.map((option) => {
    const onclick = ({ target }) => {
      for (const button of buttons) button.setAttribute("aria-pressed", button === target);
      onChoose(option);
    };
    return html("button", { "aria-pressed": option === chosen, onclick }, option);
  });
  return html("span", { class: "switch" }, buttons);
}

