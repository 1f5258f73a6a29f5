// Only the filter needs a script; cells open without one.
const search = document.getElementById("search");
const faultsOnly = document.getElementById("faults-only");

function filter() {
  const words = search.value.toLowerCase().split(/\s+/);
  for (const block of document.querySelectorAll(".matrix tbody")) {
    const heading = block.querySelector(".case").textContent;
    for (const line of block.querySelectorAll(".line")) {
      const name = `${heading} ${line.querySelector("th").textContent}`.toLowerCase();
      const isWanted = !faultsOnly.checked || line.querySelector(".silent, .loud");
      line.hidden = !(isWanted && words.every((word) => name.includes(word)));
    }
    block.hidden = !block.querySelector(".line:not([hidden])");
  }
}

document.getElementById("filters").hidden = false;
document.getElementById("filters").addEventListener("input", filter);
