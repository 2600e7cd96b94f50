// A tree too large for one sheet is printed as an outline, at full size, on as many as it needs.

const [SHEET_WIDTH, SHEET_HEIGHT] = [720, 820];
const LEAST_SCALE = 0.75;

function outlineSheets() {
  const indent = Math.min(30, 240 / view.depth);
  const right = indent * view.depth + Math.max(...nodes.map((node) => node.test[0])) + 16;
  const [lines, rows] = [[], []];
  const visit = (id, top, parentMiddle) => {
    const { depth, test, result, testCard, resultCard } = nodes[id];
    const height = Math.max(test[1], isEnd(id) ? result[1] : 0) + GAP_DOWN;
    const [x, middle] = [1 + indent * depth, top + height / 2];
    const cards = [copyOf(testCard, x, middle - test[1] / 2)];
    if (id) lines.push(ribbon(id, `M${x - indent / 2} ${parentMiddle}V${middle}H${x}`));
    if (isEnd(id)) {
      lines.push(ribbon(id, `M${x + test[0]} ${middle}H${right}`));
      cards.push(copyOf(resultCard, right, middle - result[1] / 2));
    }
    rows.push({ top, bottom: top + height, cards });
    const children = isEnd(id) ? [] : childrenOf(id);
    return children.reduce((next, child) => visit(child, next, middle), top + height);
  };
  visit(0, 0, 0);
  for (const line of lines) line.setAttribute("stroke-width", 2);
  const width = Math.max(right + nodes[0].result[0] + 1, SHEET_WIDTH);
  const sheets = [];
  for (let first = 0, last = 0; first < rows.length; first = ++last) {
    while (rows[last + 1]?.bottom - rows[first].top <= SHEET_HEIGHT) last++;
    const box = [0, rows[first].top, width, rows[last].bottom - rows[first].top];
    const cards = rows.slice(first, last + 1).flatMap((row) => row.cards);
    sheets.push(drawing(box, ...lines.map((line) => line.cloneNode()), ...cards));
  }
  return sheets;
}

function wholeSheet() {
  const box = [-1, 0, Math.max(view.width + 2, SHEET_WIDTH), view.height];
  return drawing(box, copyOf(byId("ribbons"), 0, 0), copyOf(byId("cards"), 0, 0));
}

addEventListener("beforeprint", () => {
  const scale = Math.min(SHEET_WIDTH / view.width, 1);
  const fits = scale >= LEAST_SCALE && view.height * scale <= SHEET_HEIGHT;
  byId("sheets").replaceChildren(...(fits ? [wholeSheet()] : outlineSheets()));
});
addEventListener("afterprint", () => byId("sheets").replaceChildren());
