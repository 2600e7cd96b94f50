// Connects the controls.

function choose(id) {
  const node = nodes[id];
  view.chosen = id;
  reveal(id);
  highlight();
  const rule = id
    ? node.conditions.map((condition) => create("span", { class: "condition" }, condition))
    : ["All rows. Click a card to see its rule and counts."];
  const statistics = node.statistics.map(([name, value]) =>
    create("div", {}, create("dt", {}, name), create("dd", {}, value)),
  );
  byId("node").replaceChildren(
    create("h2", {}, `${node.split ? "Node" : "Leaf"} ${id}`),
    create("p", {}, ...rule),
    create("dl", {}, ...statistics),
  );
}

let dragged = 0;
viewport.onpointerdown = () => (dragged = 0);
viewport.onpointermove = (event) => {
  if (event.buttons !== 1 || event.pointerType !== "mouse") return;
  dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
  viewport.scrollBy(-event.movementX, -event.movementY);
};
viewport.onclick = (event) => {
  const id = Number(event.target.closest("#cards > g")?.dataset.node ?? 0);
  if (dragged > 4) return;
  if (event.target.closest(".toggle")) toggle(id);
  else if (id || view.chosen) {
    const { scrollTop } = viewport;
    choose(id);
    viewport.scrollTop = scrollTop;
  }
};
viewport.onkeydown = (event) => {
  const id = Number(event.target.dataset.node);
  if (Number.isNaN(id) || !["Enter", " "].includes(event.key)) return;
  event.preventDefault();
  if (event.key === " " && nodes[id].split) toggle(id);
  choose(id);
  nodes[id].testCard.focus();
};
viewport.addEventListener(
  "wheel",
  (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const { left, top } = viewport.getBoundingClientRect();
    zoomBy(Math.exp(-event.deltaY / 400), event.clientX - left, event.clientY - top);
  },
  { passive: false },
);

function fit() {
  view.isFitted = true;
  // With no room beside the tree, the chosen node's panel floats over it.
  const isAlone = byId("tree").offsetWidth === byId("explorer").offsetWidth;
  (isAlone ? byId("tree") : document.querySelector("aside")).append(byId("node"));
  setZoom(fittingZoom());
}

byId("fewer").onclick = () => showDepth(view.depth - 1);
byId("more").onclick = () => showDepth(view.depth + 1);
byId("zoom-in").onclick = () => zoomBy(1.25);
byId("zoom-out").onclick = () => zoomBy(0.8);
byId("fit").onclick = fit;
byId("restart").onclick = restart;
byId("rules").onclick = ({ target }) => target.dataset.node && choose(Number(target.dataset.node));
byId("copy")?.addEventListener("click", ({ target }) => {
  getSelection().selectAllChildren(byId("query"));
  // Unlike navigator.clipboard, this also works in a notebook's frame and over plain HTTP.
  target.textContent = document.execCommand("copy") ? "Copied" : "Selected";
});

addEventListener("resize", () => view.isFitted && fit());

showDepth(model.openDepth);
// The side panel moves below a tree that would otherwise be drawn too small to read.
byId("explorer").style.setProperty("--tree-width", `${0.85 * view.width + 40}px`);
fit();
restart();
