// Asks for this very page again, so that it works wherever the router is mounted.
const stale = document.getElementById("stale");
let shownAt = new Date();

async function refresh() {
  try {
    const reply = await fetch(location.origin + location.pathname, { signal: AbortSignal.timeout(10000) });
    if (!reply.ok) throw new Error(reply.statusText);
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    // Replacing the text would undo a selection that is about to be copied.
    if (getSelection().isCollapsed) {
      document.querySelector("main").replaceChildren(...page.querySelector("main").childNodes);
      document.title = page.title;
      shownAt = new Date();
    }
    stale.hidden = true;
  } catch {
    stale.textContent = `The program does not answer. This is how it stood at ${shownAt.toLocaleTimeString()}.`;
    stale.hidden = false;
  }
  setTimeout(refresh, 2000);
}

setTimeout(refresh, 2000);
