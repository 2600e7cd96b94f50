// Places the cards as plot/diagram.py does, for whichever splits are collapsed.

const byId = (id) => document.getElementById(id);
const picture = byId("picture");
const viewport = byId("viewport");
const [GAP_ACROSS, GAP_DOWN] = model.gaps;
const MARGIN = 8;

const collapsed = new Set();
const view = { width: 0, height: 0, depth: 0, zoom: 1, isFitted: true, chosen: 0 };
const childrenOf = (id) => (nodes[id].split ? [id + 1, nodes[id].upper] : []);
const isEnd = (id) => !nodes[id].split || collapsed.has(id);

function create(name, attributes = {}, ...children) {
  const isDrawn = ["svg", "g", "path", "circle"].includes(name);
  const element = isDrawn
    ? document.createElementNS(picture.namespaceURI, name)
    : document.createElement(name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.append(...children);
  return element;
}

for (const card of [...byId("cards").children]) {
  const id = Number(card.dataset.node);
  const node = nodes[id];
  node[`${card.classList[0]}Card`] = card;
  for (const child of childrenOf(id)) nodes[child].parent = id;
  if (card.classList[0] !== "test") continue;
  card.setAttribute("tabindex", 0);
  card.setAttribute("aria-label", node.branch);
  if (!node.split) continue;
  const place = `translate(${node.test[0] + 3} ${node.test[1] / 2})`;
  const signs = [create("path", { d: "M-3.5 0h7" }), create("path", { d: "M0 -3.5v7" })];
  card.append(create("g", { class: "toggle", transform: place }, create("circle", { r: 7 }), ...signs));
}

function drawing(box, ...parts) {
  const font = picture.getAttribute("font-family");
  return create("svg", { viewBox: box.join(" "), "font-family": font }, ...parts);
}

function copyOf(card, x, y) {
  return create("g", { transform: `translate(${x} ${y})` }, ...card.cloneNode(true).childNodes);
}

function pathTo(id) {
  return id ? [...pathTo(nodes[id].parent), id] : [0];
}

function ribbon(id, outline) {
  const [stroke, width] = nodes[id].ribbon;
  return create("path", { d: outline, stroke, "stroke-width": width, "data-node": id });
}

function layOut() {
  const shown = [];
  const measure = (id) => {
    const node = nodes[id];
    view.depth = Math.max(view.depth, node.depth);
    node.needed = isEnd(id) ? node.result[1] + GAP_DOWN : measure(id + 1) + measure(node.upper);
    return (node.span = Math.max(node.needed, node.test[1] + GAP_DOWN));
  };
  view.depth = 0;
  view.height = measure(0);
  const right = model.lefts[view.depth + 1];
  view.width = right + nodes[0].result[0];
  const ribbons = [];
  const show = (card, x, middle, height) => {
    card.setAttribute("transform", `translate(${x} ${middle - height / 2})`);
    shown.push(card);
  };
  const place = (id, top) => {
    const node = nodes[id];
    const start = model.lefts[node.depth] + node.test[0];
    let middle = top + node.span / 2;
    if (isEnd(id)) {
      ribbons.push(ribbon(id, `M${start} ${middle}H${right}`));
      show(node.resultCard, right, middle, node.result[1]);
    } else {
      const [lower, upper] = childrenOf(id);
      const first = middle - node.needed / 2;
      const heights = [place(lower, first), place(upper, first + nodes[lower].span)];
      const slack = (node.span - node.test[1] - GAP_DOWN) / 2;
      const wanted = model.isTall ? heights[0] : (heights[0] + heights[1]) / 2;
      middle = Math.min(Math.max(wanted, middle - slack), middle + slack);
      const offsets = [-nodes[upper].ribbon[1] / 2, nodes[lower].ribbon[1] / 2];
      [lower, upper].forEach((child, side) => {
        const [from, to, bend] = [middle + offsets[side], heights[side], start + GAP_ACROSS / 2];
        const outline = `M${start} ${from}C${bend} ${from} ${bend} ${to} ${start + GAP_ACROSS} ${to}`;
        ribbons.push(ribbon(child, outline));
      });
    }
    if (node.split) node.testCard.setAttribute("aria-expanded", !collapsed.has(id));
    show(node.testCard, model.lefts[node.depth], middle, node.test[1]);
    return middle;
  };
  place(0, 0);
  byId("ribbons").replaceChildren(...ribbons);
  byId("cards").replaceChildren(...shown);
  const box = [-MARGIN, -MARGIN, view.width + 2 * MARGIN, view.height + 2 * MARGIN];
  picture.setAttribute("viewBox", box.join(" "));
  highlight();
  setZoom(view.isFitted ? fittingZoom() : view.zoom);
}

function fittingZoom() {
  return Math.min(Math.max((viewport.clientWidth - 2) / (view.width + 2 * MARGIN), 0.6), 1.1);
}

// What lies under the point (x, y) of the viewport stays there.
function setZoom(zoom, x = viewport.clientWidth / 2, y = viewport.clientHeight / 2) {
  const ratio = Math.min(Math.max(zoom, 0.05), 4) / view.zoom;
  const [left, top] = [(viewport.scrollLeft + x) * ratio - x, (viewport.scrollTop + y) * ratio - y];
  view.zoom *= ratio;
  picture.setAttribute("width", (view.width + 2 * MARGIN) * view.zoom);
  picture.setAttribute("height", (view.height + 2 * MARGIN) * view.zoom);
  viewport.scrollTo(view.isFitted ? 0 : left, viewport.scrollTop || !view.isFitted ? top : 0);
}

function zoomBy(factor, x, y) {
  view.isFitted = false;
  setZoom(view.zoom * factor, x, y);
}

function highlight() {
  const path = new Set(pathTo(view.chosen));
  picture.classList.toggle("following", view.chosen > 0);
  for (const part of picture.querySelectorAll("[data-node]")) {
    const id = Number(part.dataset.node);
    part.classList.toggle("on-path", path.has(id));
    part.classList.toggle("chosen", id === view.chosen);
  }
}

// The node that was clicked stays where it is on the screen.
function toggle(id) {
  const card = nodes[id].testCard;
  const before = card.getBoundingClientRect().top;
  if (!collapsed.delete(id)) collapsed.add(id);
  layOut();
  viewport.scrollBy(0, card.getBoundingClientRect().top - before);
}

function showDepth(depth) {
  collapsed.clear();
  nodes.forEach((node, id) => node.split && node.depth >= depth && collapsed.add(id));
  layOut();
}

function reveal(id) {
  if (pathTo(id).slice(0, -1).filter((above) => collapsed.delete(above)).length) layOut();
  const card = nodes[id].testCard.getBoundingClientRect();
  const seen = viewport.getBoundingClientRect();
  if (card.top < seen.top || card.bottom > seen.bottom) {
    viewport.scrollBy(0, card.top + card.height / 2 - seen.top - seen.height / 2);
  }
}
