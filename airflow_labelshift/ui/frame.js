// Airflow shows these pages in a frame, which neither follows its dark switch nor opens links outside itself.
if (parent !== window) {
  const root = document.currentScript.dataset.root, outer = parent.document.documentElement;
  const follow = () => {
    document.documentElement.style.colorScheme = outer.classList.contains("dark") ? "dark" : "light";
  };
  follow();
  new MutationObserver(follow).observe(outer, { attributes: true });

  addEventListener("click", (event) => {
    const link = event.target.closest("a"), isAirflow = link?.origin === location.origin;
    if (!link || !link.protocol.startsWith("http") || (isAirflow && link.pathname.startsWith(root))) return;
    event.preventDefault();
    const target = isAirflow ? "_self" : "_blank";
    Object.assign(parent.document.createElement("a"), { href: link.href, target, rel: "noopener" }).click();
  });
}
