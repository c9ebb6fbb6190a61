const byName = new Intl.Collator(undefined, { numeric: true });

function sortTable(table, heading) {
  const numeric = heading.classList.contains("number");
  const sorted = heading.getAttribute("aria-sort");
  // Numbers start with the largest, since the costliest layer is what one looks for.
  const descending = sorted ? sorted === "ascending" : numeric;
  const compare = (first, second) => {
    const [a, b] = [first, second].map((row) => row.cells[heading.cellIndex]);
    const direction = descending ? -1 : 1;
    if (!numeric) return direction * byName.compare(a.textContent, b.textContent);
    const [x, y] = [a.dataset.value, b.dataset.value];
    return x && y ? direction * (x - y) : !x - !y; // empty cells stay last
  };
  const body = table.tBodies[0];
  body.append(...[...body.rows].sort(compare));
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
}

for (const table of document.querySelectorAll("table.sortable")) {
  for (const heading of table.tHead.rows[0].cells) {
    heading.addEventListener("click", () => sortTable(table, heading));
  }
}
