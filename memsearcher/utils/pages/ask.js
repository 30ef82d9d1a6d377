// The page of `memsearcher serve`: a streaming client of its own chat route.
const question = make("input", { required: true, autofocus: true, placeholder: "Ask a question", ariaLabel: "Question" });
const key = make("input", { type: "password", placeholder: "API key", ariaLabel: "API key", hidden: !data.needs_key });
const button = make("button", "Ask");
const [result, memory, events] = [make("div", { role: "status" }), make("div.panel"), make("div")];
const form = make("form.controls", question, key, button);
main.append(form, result, make("h2", "Memory"), make("p.note", "All that the next turn knows."), memory, make("h2", "Turns"), events);

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const messages = (rest + part.value).split("\n\n");
    rest = messages.pop();
    for (const message of messages) {
      if (message === "data: [DONE]") return;
      yield JSON.parse(message.slice("data: ".length));
    }
  }
  throw new Error("The connection ended early.");
}

async function ask(signal) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${key.value.trim()}` };
  const body = JSON.stringify({ stream: true, messages: [{ role: "user", content: question.value }] });
  const response = await fetch("v1/chat/completions", { method: "POST", headers, body, signal });
  if (!response.ok) throw new Error((await response.json().catch(() => ({}))).error?.message ?? response.statusText);
  for await (const { error, choices, memsearcher: details } of chunks(response)) {
    if (error) throw new Error(error.message);
    for (const event of details?.events ?? []) {
      events.append(showEvent(event));
      if (event.diff) memory.replaceChildren(...showDiff(event.diff));
    }
    if (details?.stop_reason === "answered") {
      const sources = details.sources.length ? make("div.event", make("span.label", "sources"), make("div", details.sources.map(showPassage))) : "";
      result.replaceChildren(make("h2", choices[0].delta.content), sources);
    } else if (details?.stop_reason) {
      result.replaceChildren(make("p.bad", `The agent gave no answer (${words(details.stop_reason)}).`));
    }
  }
}

let running = null;
button.onclick = (click) => {
  if (!running) return;
  click.preventDefault();
  running.abort();
};
form.onsubmit = async (submit) => {
  submit.preventDefault();
  running = new AbortController();
  button.textContent = "Stop";
  result.replaceChildren(make("p.note", "Working…"));
  for (const part of [memory, events]) part.replaceChildren();
  await ask(running.signal).catch((error) => result.replaceChildren(make("p.bad", running.signal.aborted ? "Stopped." : error.message)));
  running = null;
  button.textContent = "Ask";
};
