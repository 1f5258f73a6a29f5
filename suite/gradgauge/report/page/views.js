// Each view takes the query of its address, and returns its title and its parts.
const ANY = "any";
const PAGE = 40;
const sizes = distinct(data.rows.map((row) => row.size)).sort((a, b) => (a === "large") - (b === "large"));

function paged(view, query, things) {
  const number = Math.max(1, Number(query.page) || 1);
  const link = (to, words) => el("a", { href: address(view, { ...query, page: to }) }, words);
  const pages = things.length > PAGE && el(
    "p.choices",
    `Showing ${(number - 1) * PAGE + 1} to ${Math.min(things.length, number * PAGE)} of ${things.length}.`,
    number > 1 && link(number - 1, "Previous"),
    number * PAGE < things.length && link(number + 1, "Next"),
  );
  return [things.slice((number - 1) * PAGE, number * PAGE), pages];
}

function answer(row) {
  const square = row.winner && squareOf(row, row.winner);
  const name = square ? el("a", { href: cellAddress(row, square) }, breakable(row.winner)) : row.winner;
  const isEager = row.winner === "eager";
  return [
    [el("b", breakable(row.shown)), el("small", row.about)],
    row.winner ? [el("b.pick", name), ours(square), row.ties.length > 0 && el("small", `It ties with ${row.ties.join(", ")}.`)] : row.claim,
    isEager ? "Nothing that is right is surely faster." : square && [el("b", square.times), el("small", square.payback)],
    row.products,
    square && turnOn(square.name),
  ];
}

function use(given) {
  const query = { for: ANY, size: sizes.includes("large") ? "large" : ANY, ...given };
  const fits = (row) => [ANY, row.use].includes(query.for) && [ANY, row.size].includes(query.size);
  const named = data.rows.filter(fits).map((row) => ({ ...row, shown: query.size === ANY ? row.label : row.family }));
  const [rows, pages] = paged("use", query, named);
  const uses = distinct(data.rows.map((row) => row.use));
  const probes = meaning("uses", query.for) && data.probesOfUse[query.for];
  return [
    "What should I use?",
    el("p.choices", choice("use", query, "for", "Use", [ANY, ...uses]), choice("use", query, "size", "Size", [ANY, ...sizes])),
    probes && el("p.quiet", `${meaning("uses", query.for)} A backend is right for it if it passes ${probes.join(", ")}.`),
    query.size === "small" && el("p.quiet", "At the small size a step is mostly Python, so its speeds do not hold for real models."),
    pages,
    rows.length === 0 ? el("p", "These results have no row for that use and size.") : [
      table(["Case", "Best of those tried", "Speed-up over eager", "Matrix products in eager's step", "Turn it on"], rows.map(answer)),
      el("h3", "Every backend"),
      grid(rows),
    ],
  ];
}

function faults(given) {
  const query = { backend: ANY, kind: "any fault", search: "", ...given };
  const kinds = { "any fault": ["silent", "loud"], "silent fault": ["silent"], "loud fault": ["loud"], "not judged": ["unjudged"], ok: ["pass"] };
  const words = query.search.toLowerCase().split(/\s+/);
  const found = data.rows
    .flatMap((row) => row.squares.flatMap((square) => square.own.map((n) => ({ row, square, cell: data.cells[n] }))))
    .filter(({ square, cell }) => [ANY, square.backend].includes(query.backend) && kinds[query.kind]?.includes(cell.kind))
    .filter(({ row, cell }) => words.every((word) => `${row.label} ${cell.probe} ${cell.detail}`.toLowerCase().includes(word)))
    .sort((a, b) => (b.cell.kind === "silent") - (a.cell.kind === "silent"));
  const [shown, pages] = paged("faults", query, found);
  const onchange = ({ target }) => (location.hash = address("faults", { ...query, page: null, search: target.value }));
  const item = ({ row, square, cell }) =>
    el("li", chip(cell, cellAddress(row, square, cell.probe)), el("span", el("b", row.label), `, ${square.backend}, ${cell.probe}. ${cell.detail}`));
  return [
    "Why is this red?",
    el("p.quiet", "A silent fault differs from eager and raises nothing. A loud one raises, crashes or runs out of time."),
    el(
      "p.choices",
      choice("faults", query, "backend", "Backend", [ANY, ...data.backends, ...data.unavailable]),
      choice("faults", query, "kind", "Verdict", Object.keys(kinds)),
      el("label", "Search ", el("input", { id: "search", type: "search", value: query.search, onchange })),
    ),
    found.length === 0 ? el("p", "No cell matches. Choose another backend or verdict, or fewer words.") : el("ul.faults", shown.map(item)),
    pages,
  ];
}

function instead(row, square) {
  const right = row.squares.filter((each) => !each.objection && each !== square && each.backend !== "eager");
  const best = right.find((each) => each.backend === row.winner) ?? (row.winner ? null : right[0]);
  const link = (each) => [el("a", { href: cellAddress(row, each) }, each.backend), ours(each), each.times && ` at ${each.times}`];
  return [
    el("h3", "What to use instead"),
    best ? [el("p", "Use ", link(best), "."), turnOn(best.name)] : el("p", "Stay with eager. No other backend here is both right and surely faster."),
    right.some((each) => each !== best) && el("p", "Also right: ", right.filter((each) => each !== best).map((each, n) => [n > 0 && ", ", link(each)]), "."),
  ];
}

function cell(query) {
  const row = data.rows.find((each) => each.id === query.row);
  const square = row && squareOf(row, query.backend);
  if (!square) return ["No such cell", el("p", "These results do not hold that case and backend.")];
  const section = (each) => {
    const title = el("a", { href: cellAddress(row, square, each.probe) }, each.probe);
    const isOpen = query.probe ? each.probe === query.probe : each === data.cells[square.basis[0]];
    return el("section", el("h3", chip(each), " ", title, each.size !== row.size && el("small", `from the ${each.size} size`)), cellDetails(each, isOpen));
  };
  const [asked, basis, beyond] = [[...square.basis, ...square.beyond], square.basis, square.beyond].map((numbers, n) =>
    numbers.map((number) => data.cells[number]).filter((each) => (each.probe === query.probe) === (n === 0)),
  );
  const purpose = row.use ? ` for ${row.use}` : "";
  return [
    `${row.label}, ${square.backend}`,
    terms([["The case", row.about], ["The backend", meaning("backends", square.name)?.what]].filter(([, text]) => text)),
    el(
      "p.verdict",
      square.objection ? `It is not shown to be right${purpose}: ${square.objection}.` : `It is right${purpose}, on ${square.restsOn}.`,
      !square.objection && square.unjudged.length > 0 && ` Not judged: ${square.unjudged.join(", ")}.`,
      row.winner === square.backend && ` ${row.claim}`,
    ),
    asked.map(section),
    square.objection ? [basis.slice(0, 1).map(section), instead(row, square)] : [el("p", square.payback), turnOn(square.name)],
    square.timing.length > 0 && [el("h3", "Speed"), terms(square.timing)],
    basis.slice(square.objection ? 1 : 0).map(section),
    beyond.length > 0 && [el("h3.apart", `Probes that ${row.use} does not need`), beyond.map(section)],
  ];
}

function changesOf(source) {
  const changes = data[source];
  const place = (row) => (each, n) =>
    each && [chip(each, address("change", { in: source, cell: row.name, under: changes.versions[n] })), row.ways[n] && el(`b.way.${row.ways[n]}`, row.ways[n])];
  const name = (row) => [breakable(row.name), row.report && el("a.report", { href: row.report }, "report")];
  return [
    el("p", changes.headline),
    table(["Step", "Worse", "Better"], changes.tally.map((step) => step.map(String))),
    changes.rows.length > 0 && table(["Cell that changed", ...changes.versions], changes.rows.map((row) => [name(row), ...row.cells.map(place(row))])),
    changes.slower.length > 0 && [el("h4", "Worse: slower, beyond the noise"), list(changes.slower)],
    changes.faster.length > 0 && [el("h4", "Better: faster, beyond the noise"), list(changes.faster)],
    changes.notCompared.length > 0 && folded("What was not compared, and why", list(changes.notCompared)),
  ];
}

const upgrade = () => [
  "Should I upgrade torch?",
  el(
    "section.changes",
    el("h3", "These results"),
    data.changes ? changesOf("changes") : [el("p", "They come from one release. To compare releases on your own model:"), code("gradgauge check model.py --torch 2.8,2.16")],
    data.files.length > 1 && [el("p.quiet", "Where these files hold the same row, the other views show the last one's."), list(data.files)],
  ),
  el("section.corpus", el("h3", "The corpus of known faults"), el("p.quiet", "These small cases come with gradgauge, with their verdicts on a CPU under each release."), changesOf("corpus")),
];

function change(query) {
  const changes = ["changes", "corpus"].includes(query.in) && data[query.in];
  const found = changes?.rows?.find((row) => row.name === query.cell)?.cells[changes.versions.indexOf(query.under)];
  return found ? [`${query.cell}, under ${query.under}`, el("p", chip(found)), cellDetails(found, true)] : cell({});
}

function bars(rows, backend, most) {
  return rows.map((row) => {
    const square = squareOf(row, backend);
    if (!square) return "not run";
    const bar = square.speedup && el(`span.bar.${square.objection ? "lost" : ""}`, { style: `width: ${(60 * square.speedup) / most}%` });
    return el("a.speed", { href: cellAddress(row, square) }, bar, square.times && el(square.objection ? "s" : "span", square.times), square.objection && ` ${square.mark}`);
  });
}

async function scale(given) {
  const isTimed = (row) => row.squares.some((square) => square.speedup);
  const families = distinct(data.rows.map((row) => row.family)).filter((name) => data.rows.filter((row) => row.family === name && isTimed(row)).length > 1);
  const query = { case: ANY, ...given };
  const section = (name) => {
    const rows = data.rows.filter((row) => row.family === name).sort((a, b) => sizes.indexOf(a.size) - sizes.indexOf(b.size));
    const timed = data.backends.filter((backend) => backend !== "eager" && rows.some((row) => squareOf(row, backend)?.speedup));
    const most = Math.max(...rows.flatMap((row) => timed.map((backend) => squareOf(row, backend)?.speedup ?? 1)));
    const heading = (row) => row.size + (row.products ? `, ${row.products} matrix products` : "");
    const line = (backend) => [[breakable(backend), ours(rows.map((row) => squareOf(row, backend)).find(Boolean))], ...bars(rows, backend, most)];
    return el("section.scale", el("h3", name), el("p.quiet", rows[0].about), table(["Speed-up over eager", ...rows.map(heading)], timed.map(line)));
  };
  return [
    "How does it scale?",
    el("p.choices", choice("scale", query, "case", "Case", [ANY, ...families])),
    families.length > 0 && el("p.quiet", "Compiling saves Python's time and fuses elementwise ops. Both matter less as matrix products grow."),
    families.filter((name) => [ANY, name].includes(query.case)).map(section),
    query.case === ANY && data.figures.some((each) => each.name === "scaling") ? await figuresOf("scaling") : families.length === 0 && [
      el("p", "No case here was timed at two sizes. This command times both:"),
      code("gradgauge run --multirun size=small,large output=outputs/sizes"),
    ],
  ];
}

async function figures(given) {
  const topics = [...new Map(data.figures.map((figure) => [figure.name, figure.title]))];
  const topic = given.topic ?? topics[0]?.[0];
  return [
    "Figures",
    el("p.choices", topics.map(([name, title]) => el("a", { href: address("figures", { topic: name }), "aria-current": name === topic && "true" }, title))),
    topic ? await figuresOf(topic) : el("p", "These results hold nothing to draw."),
    data.measurements.length > 0 && [el("h3", "Further measurements"), terms(data.measurements)],
  ];
}

const names = () => [
  "Names",
  el("p", "A cell is one case, one backend and one probe. A probe is a set of calls that go identically to eager and to the backend."),
  ["uses", "verdicts", "probes"].map((group) => [el("h3", `The ${group}`), terms(Object.entries(data.names[group]))]),
  el("h3", "The backends"),
  backendTerms(data.rows.flatMap((row) => row.squares)),
  el("h3", "The machine"),
  terms(data.machine),
];

const views = new Map(Object.entries({ use, faults, cell, upgrade, change, scale, figures, names }));

async function show(event) {
  const [hash, focused] = [location.hash, document.activeElement?.id];
  const [, name, query] = hash.match(/^#?([^?]*)\??(.*)$/s);
  const view = views.has(name) ? name : "use";
  const [title, ...parts] = await views.get(view)(Object.fromEntries(new URLSearchParams(query)));
  if (hash !== location.hash) return;
  const heading = el("h2", { tabindex: "-1" }, title);
  document.querySelector("main").replaceWith(el("main", { "data-address": hash }, heading, parts));
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${view}` ? "page" : null;
  // Back restores its own scroll position, so only a new address starts at the top.
  const isNew = !history.state;
  history.replaceState("seen", "");
  if (event) (document.getElementById(focused) ?? heading).focus({ preventScroll: true });
  if (event && isNew && document.activeElement === heading) scrollTo(0, 0);
}

addEventListener("hashchange", show);
await show();
