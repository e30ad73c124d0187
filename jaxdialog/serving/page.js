"use strict";
const $ = (id) => document.getElementById(id);
const NUMBERS = ["top_k", "top_p", "temperature", "best_of", "seed", "length_penalty", "min_tokens", "max_tokens",
  "repetition_penalty", "no_repeat_ngram"];
let inFlight = null; // the AbortController of the reply that is coming

// Text from a person or the model only ever goes in through textContent.
function element(tag, className = "", textContent = "") {
  return Object.assign(document.createElement(tag), { className, textContent, dir: "auto" });
}

const linesOf = (id) => $(id).value.split("\n").filter((line) => line.trim());

function showError(message) {
  $("error").textContent = message;
  $("error").hidden = !message;
}

function refresh() {
  for (const label of document.querySelectorAll("[data-for]")) {
    label.hidden = label.control.disabled = !label.dataset.for.includes($("kind").value);
  }
  $("undo").disabled = $("reset").disabled = !$("log").children.length || Boolean(inFlight);
  $("send").textContent = inFlight ? "Stop" : "Send";
}

function showSettings(isOpen) {
  document.body.classList.toggle("open", isOpen);
  $("toggle").setAttribute("aria-expanded", isOpen);
}

async function call(path, init = {}) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${$("key").value.trim()}` };
  const response = await fetch(path, { ...init, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server does not answer. Is it still running?");
  });
  const isLocked = response.status === 401;
  [$("unlock").hidden, $("composer").hidden] = [!isLocked, isLocked];
  if (isLocked) {
    $("key").focus();
    throw new Error($("key").value ? "That is not this server's API key." : "");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function connect() {
  try {
    const [{ id, defaults }] = (await (await call("v1/models")).json()).data;
    const { beam, top_k, top_p } = defaults.decoder;
    const values = { ...defaults, top_k, top_p };
    $("model").textContent = id;
    $("kind").value = beam ? "beam" : top_k || top_p ? "sample" : "greedy";
    $("beam").value = beam ?? 5;
    for (const name of NUMBERS) $(name).value = values[name] ?? "";
    showError("");
    $("message").focus();
  } catch (error) {
    showError(error.message);
  }
  refresh();
}

function request() {
  const persona = linesOf("persona").map((content) => ({ role: "system", content }));
  const turns = [...$("log").children].map((turn) => ({ role: turn.classList[0], content: turn.textContent }));
  const decoder = { greedy: "greedy", beam: `beam:${$("beam").valueAsNumber}`, sample: "topp:1" }[$("kind").value];
  const body = { messages: [...persona, ...turns], decoder, blocked_words: linesOf("blocked"), stream: true, candidates: true };
  for (const name of NUMBERS) if (!$(name).disabled && $(name).value) body[name] = $(name).valueAsNumber;
  return JSON.stringify(body);
}

async function* choices(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done;) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk.choices[0];
    }
  }
  throw new Error("The connection closed before the reply was whole.");
}

function showCandidates(reply, { candidates, ranker }) {
  const buttons = candidates.map(({ text, score, ended }, place) => {
    const button = element("button");
    button.append(element("span", "place", place + 1), element("span", "text", text), element("span", "score", score.toFixed(3)));
    button.onclick = () => {
      reply.textContent = text;
      reply.classList.toggle("cut", !ended);
      for (const other of buttons) other.setAttribute("aria-pressed", other === button);
    };
    return button;
  });
  buttons[0].click();
  $("candidates").replaceChildren(...buttons.map(() => document.createElement("li")));
  buttons.forEach((button, place) => $("candidates").children[place].append(button));
  $("count").textContent = `${candidates.length} candidates`;
  $("ranker").textContent = `by ${ranker === "logprob" ? "log-probability" : ranker}; choose one to take it`;
  $("ranking").hidden = candidates.length < 2;
  $("candidates").scrollTop = 0;
}

async function send() {
  const text = $("message").value.trim();
  if (!text || inFlight) return;
  if (!$("settings").checkValidity()) {
    showSettings(true);
    $("settings").reportValidity();
    return;
  }
  const scroll = () => $("scroller").scrollTo(0, $("scroller").scrollHeight);
  const reply = element("p", "assistant");
  $("log").append(element("p", "user", text));
  const body = request();
  $("log").append(reply);
  $("message").value = "";
  $("ranking").hidden = true;
  inFlight = new AbortController();
  showError("");
  refresh();
  scroll();
  try {
    for await (const choice of choices(await call("v1/chat/completions", { method: "POST", body, signal: inFlight.signal }))) {
      reply.append(choice.delta.content ?? "");
      if (choice.candidates) showCandidates(reply, choice);
      scroll();
    }
  } catch (error) {
    const wasStopped = inFlight.signal.aborted;
    if (!(wasStopped && reply.textContent)) undo();
    if (!wasStopped) showError(error.message);
  }
  inFlight = null;
  refresh();
}

// What was said goes back into the box, to be edited or sent again.
function undo() {
  const [said, reply] = [...$("log").children].slice(-2);
  $("message").value ||= said.textContent;
  said.remove();
  reply.remove();
  $("ranking").hidden = true;
  refresh();
}

$("undo").onclick = undo;
$("reset").onclick = () => {
  $("log").replaceChildren();
  $("ranking").hidden = true;
  showError("");
  refresh();
};
$("toggle").onclick = () => showSettings(!document.body.classList.contains("open"));
$("kind").onchange = () => {
  $("best_of").value = $("kind").value === "beam" ? $("beam").value : 1;
  refresh();
};
$("beam").oninput = () => { $("best_of").value = $("beam").value; };
$("paper").onclick = () => {
  const values = { kind: "sample", top_k: 32, top_p: "", temperature: 1, best_of: 32, length_penalty: 0 };
  for (const [name, value] of Object.entries(values)) $(name).value = value;
  refresh();
};
$("message").onkeydown = (event) => {
  // An Enter that confirms an input method's text is not a send. Safari marks it only by key code 229.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  send();
};
document.addEventListener("submit", (event) => event.preventDefault());
$("composer").onsubmit = () => { inFlight ? inFlight.abort() : send(); };
$("unlock").onsubmit = connect;
refresh();
connect();
