// Only <main> is replaced, so the search keeps its text and its focus.
setInterval(async () => {
  if (document.hidden || !getSelection().isCollapsed) return;
  const main = document.querySelector("main"), stale = document.querySelector("#stale");
  let fresh;
  try {
    // Without the password that the address may have, which fetch refuses.
    const address = location.origin + location.pathname + location.search;
    const answer = await fetch(address, {signal: AbortSignal.timeout(25000)});
    if (answer.ok) fresh = new DOMParser().parseFromString(await answer.text(), "text/html").querySelector("main");
  } catch {}
  stale.hidden = !!fresh;
  if (!fresh) return;
  const focused = document.activeElement;
  const alike = () => [...main.querySelectorAll("a")].filter(a => a.getAttribute("href") === focused.getAttribute("href"));
  const at = alike().indexOf(focused);
  main.replaceChildren(...fresh.childNodes);
  if (at >= 0) (alike()[at] || alike()[0] || main).focus({preventScroll: true});
}, 30000);
