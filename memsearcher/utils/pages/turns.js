// What both pages share. Strings reach the page through append() alone, so they stay text.
const data = JSON.parse(document.getElementById("data").textContent);
const main = document.querySelector("main");

// make("p.note", {hidden: true}, "text", child): the properties are optional.
function make(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = Object.assign(document.createElement(tag), children[0]?.constructor === Object ? children.shift() : {});
  element.classList.add(...classes);
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

const words = (name) => name.replaceAll("_", " ");

function showDiff(runs) {
  const tags = { kept: "span", added: "ins", dropped: "del" };
  return runs.length ? runs.map(([change, text]) => make(tags[change], text)) : [make("span.note", "empty")];
}

function showPassage({ title, text }) {
  const heading = title ? [make("b", title), " "] : [];
  return make("details", make("summary", heading, text.slice(0, 120).replace(/\s+/g, " ")), text);
}

function showEvent({ turn, kind, text, passages, diff }) {
  const body = make("div", diff ? showDiff(diff) : text, passages.map(showPassage));
  return make(`div.event.${kind}`, make("span.label", `${turn} ${words(kind)}`), body);
}
