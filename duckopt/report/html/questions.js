// Asks for each value that the next split needs. Answers are kept, and can be changed.

const answers = new Map();
const forms = new Map();
const UNSEEN = Symbol("a level that training never saw");
const INPUT_TYPES = { date: "date", timestamp: "datetime-local", timestamptz: "datetime-local" };

function answer(index, value) {
  if (value === undefined) answers.delete(index);
  else answers.set(index, value);
  const { path } = ask();
  choose(path.at(-1));
}

function listedControls(index, feature) {
  const options = feature.labels.map((label, place) => [label, feature.levels[place]]);
  if (!feature.refusesUnknown) options.push(["(another value)", UNSEEN]);
  if (!feature.refusesMissing) options.push(["(missing)", null]);
  const listed = options.map(([label], place) => new Option(label, place));
  const select = create("select", { id: `answer-${index}` }, new Option("Choose…", ""), ...listed);
  select.onchange = () => answer(index, options[select.value]?.[1]);
  return [select];
}

function typedControls(index, feature) {
  const type = INPUT_TYPES[feature.type] ?? "text";
  const input = create("input", { id: `answer-${index}`, type, step: "any", autocomplete: "off" });
  if (type === "text") input.placeholder = "a number";
  const missing = create("input", { type: "checkbox" });
  input.oninput = missing.onchange = () => {
    const value = missing.checked ? null : parseAnswer(feature, input.value);
    input.disabled = missing.checked;
    input.setAttribute("aria-invalid", value === undefined && input.value !== "");
    answer(index, value);
  };
  return feature.refusesMissing ? [input] : [input, create("label", {}, missing, "missing")];
}

function formFor(index) {
  if (!forms.has(index)) {
    const feature = features[index];
    const name = feature.name + (feature.type === "timestamptz" ? " (UTC)" : "");
    const label = create("label", { for: `answer-${index}` }, name);
    const controls = (feature.isListed ? listedControls : typedControls)(index, feature);
    const attributes = { class: "question", "data-feature": index };
    forms.set(index, create("div", attributes, label, create("div", {}, ...controls)));
  }
  return forms.get(index);
}

function ask() {
  const route = walk(answers);
  const list = byId("questions");
  // Moving a field would take the focus from it, so those already in place stay.
  const wanted = [...route.asked].map(formFor);
  wanted.forEach((form, place) => {
    if (list.children[place] !== form) list.insertBefore(form, list.children[place] ?? null);
  });
  while (list.children.length > wanted.length) list.lastChild.remove();
  const [outcome, leaf] = [byId("outcome"), route.path.at(-1)];
  outcome.dataset.leaf = route.isDone ? leaf : "";
  outcome.replaceChildren(...(route.isDone ? [resultPicture(leaf)] : []));
  return route;
}

function resultPicture(id) {
  const [width, height] = nodes[id].result;
  return drawing([0, 0, width + 2, height + 2], copyOf(nodes[id].resultCard, 1, 1));
}

function restart() {
  answers.clear();
  forms.clear();
  ask();
  choose(0);
}
