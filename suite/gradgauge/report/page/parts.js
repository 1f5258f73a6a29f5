// What the views are made of. Text reaches the page only as text nodes, so it is never markup.
async function unpacked(id) {
  const bytes = Uint8Array.from(atob(document.getElementById(id).textContent), (each) => each.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

const data = await unpacked("content");
const isShown = (part) => part !== null && part !== undefined && part !== false && part !== "";
const distinct = (things) => [...new Set(things)].filter(Boolean);
const meaning = (group, name) => (Object.hasOwn(data.names[group], name) ? data.names[group][name] : undefined);

// el("a.chip", {href}, ...children). The attributes are optional.
function el(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  const attributes = parts[0]?.constructor === Object ? parts.shift() : {};
  for (const [key, value] of Object.entries(attributes).filter(([, value]) => isShown(value))) {
    if (key.startsWith("on")) node[key] = value;
    else node.setAttribute(key, value);
  }
  node.append(...parts.flat(Infinity).filter(isShown));
  return node;
}

function address(view, query = {}) {
  const given = String(new URLSearchParams(Object.entries(query).filter(([, value]) => isShown(value))));
  return `#${view}${given && "?"}${given.replace(/%2C|%3A|%2F/g, decodeURIComponent)}`;
}

const breakable = (name) => name.split(/(?<=[_/])/).flatMap((piece, n) => (n ? [el("wbr"), piece] : [piece]));
const cellAddress = (row, square, probe) => address("cell", { row: row.id, backend: square.backend, probe });
const squareOf = (row, backend) => row.squares.find((square) => square.backend === backend);
const ours = (square) => square?.ours && el("span.ours", "ours");
const chip = (cell, href) => el(`${href ? "a" : "span"}.chip.${cell.kind}`, { href, title: meaning("verdicts", cell.verdict) }, cell.mark);
const list = (sentences) => sentences.length > 0 && el("ul", sentences.map((each) => el("li", each)));
const terms = (pairs) => pairs.length > 0 && el("dl", pairs.map(([term, text]) => [el("dt", term), el("dd", text)]));
const folded = (title, ...parts) => el("details", el("summary", title), parts);

function table(headings, rows) {
  const line = ([first, ...rest]) =>
    el("tr", el("th", { scope: "row" }, first), rest.map((each, n) => el("td", { "data-label": headings[n + 1] }, each)));
  return el("table.stacking", el("thead", el("tr", headings.map((each) => el("th", each)))), el("tbody", rows.map(line)));
}

function code(text) {
  const pre = el("pre", text);
  const copy = async ({ target }) => {
    getSelection().selectAllChildren(pre);
    await navigator.clipboard?.writeText(text).then(() => (target.textContent = "Copied"), () => {});
  };
  return el("div.code", pre, el("button", { onclick: copy }, "Copy"));
}

function turnOn(backend) {
  const lines = meaning("backends", backend)?.code;
  if (!lines || backend === "eager") return null;
  return lines.includes("\n") ? folded(`${lines.split("\n").length} lines of code`, code(lines)) : code(lines);
}

// A choice is part of the address, so a reload and Back keep it.
function choice(view, query, key, label, options) {
  const onchange = ({ target }) => (location.hash = address(view, { ...query, page: null, [key]: target.value }));
  const each = (option) => el("option", { selected: option === query[key] }, option);
  return options.length > 2 && el("label", label, " ", el("select", { id: key, onchange }, options.map(each)));
}

function backendTerms(squares) {
  const known = [...new Map(squares.map((square) => [square.name, square])).values()];
  const about = (square) => meaning("backends", square.name)?.what ?? "A backend that these results bring along.";
  return terms(known.map((square) => [[breakable(square.name), ours(square)], about(square)]));
}

function squareLink(row, square) {
  const isBest = row.winner === square.backend;
  const otherFaults = square.beyond.some((n) => data.cells[n].kind === "silent");
  return el(
    `a.square.${square.kind}.${square.faster ? "faster" : ""}.${isBest ? "best" : ""}`,
    { href: cellAddress(row, square) },
    el("span.backend", square.backend, square.ours && " (ours)"),
    el("span", square.mark, isBest && " ★", otherFaults && " †"),
    square.times && el(square.objection ? "s" : "b", square.times),
    el("small", square.failing.join(", ") || (square.kind === "pass" && square.restsOn)),
  );
}

function grid(rows) {
  const columns = data.backends.filter((backend) => rows.some((row) => squareOf(row, backend)));
  const samples = columns.map((backend) => rows.map((row) => squareOf(row, backend)).find(Boolean));
  const place = (row, backend) => {
    const square = squareOf(row, backend);
    return square ? el("td", squareLink(row, square)) : el("td.blank", { "aria-label": "not run" });
  };
  const heading = (square) => el("th", { scope: "col", title: meaning("backends", square.name)?.what }, breakable(square.backend), ours(square));
  const blanks = samples.filter((square) => rows.some((row) => !squareOf(row, square.backend)));
  const why = (square) => `It was not run there. ${meaning("backends", square.name)?.serves ?? ""}`;
  return [
    el(
      "p.legend",
      el("span.chip.pass", "✓ agrees with eager"), el("span.chip.pass.faster", "and is surely faster"),
      el("span.chip.silent", "✗ differs silently"), el("span.chip.loud", "! fails aloud"), el("span.chip.unjudged", "· not judged"),
      el("span", "★ best of those tried"), el("span", "† a silent fault outside this row's use"),
      el("span", el("s", "1.5x"), " a speed that is no win"),
    ),
    el(
      `table.grid.${columns.length > 10 ? "crowded" : ""}`,
      { style: `--columns: ${columns.length}` },
      el("thead", el("tr", el("td"), samples.map(heading))),
      el("tbody", rows.map((row) => el("tr", el("th", { scope: "row", title: row.about }, breakable(row.shown)), columns.map((each) => place(row, each))))),
    ),
    el("h3", "The backends"),
    backendTerms(samples),
    blanks.length > 0 && [el("h3", "Why a square is blank"), terms(blanks.map((square) => [breakable(square.backend), why(square)]))],
    data.unavailable.length > 0 && el("p.quiet", `Unavailable on this machine: ${data.unavailable.join(", ")}.`),
  ];
}

function cellDetails(cell, isOpen) {
  return [
    el("p", cell.detail || meaning("verdicts", cell.verdict)),
    el("p.quiet", meaning("probes", cell.probe) && `The probe: ${meaning("probes", cell.probe)}`),
    cell.commands.slice(0, isOpen ? 3 : 0).map(([purpose, command]) => [el("h4", purpose), code(command)]),
    folded(
      isOpen ? "Evidence" : "Commands and evidence",
      cell.commands.slice(isOpen ? 3 : 0).map(([purpose, command]) => [el("h4", purpose), code(command)]),
      list(cell.notes),
      terms(cell.facts),
      cell.tensors.length > 0 && table(["Tensor", "Error", "Rounding allows"], cell.tensors),
    ),
  ];
}

let pictures;
async function figuresOf(topic) {
  pictures ??= await unpacked("pictures");
  const found = data.figures.filter((figure) => figure.name === topic);
  // As an image, each SVG keeps its ids and styles to itself.
  const image = (figure) => el("img", { alt: `${figure.title}. ${figure.caption}`, src: `data:image/svg+xml,${encodeURIComponent(pictures[figure.file])}` });
  return [el("p.quiet", found[0]?.caption), found.map((each) => el("figure", image(each), el("figcaption", `figures/${each.file}.svg and .png`)))];
}
