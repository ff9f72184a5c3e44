// The chat box. The answers arrive as lines of JSON.
import { byId, fill, prose } from "./text.js";

const SIDES = ["base", "tuned"];

export function showChat(names) {
  byId("chat").hidden = !names;
  byId("no-chat").hidden = Boolean(names);
  for (const side of names ? SIDES : []) fill(`${side}-name`, names[side]);
}

async function* pieces(prompt) {
  const response = await fetch("chat", {
    method: "POST",
    headers: { "X-Hecopipe-Chat": "1" },
    referrerPolicy: "same-origin",  // or the browser hides the page's origin
    body: prompt,
  });
  if (!response.ok) throw new Error(await response.text());
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

byId("chat").addEventListener("submit", async (event) => {
  event.preventDefault();
  byId("ask").disabled = true;
  byId("answers").hidden = false;
  for (const side of SIDES) fill(side);
  fill("chat-status", "Waiting for the model, which may have to be loaded first.");
  try {
    for await (const { side, text, error } of pieces(byId("prompt").value)) {
      if (error) throw new Error(error);
      fill("chat-status");
      byId(side).append(text);
    }
  } catch (error) {
    fill("chat-status", ...prose(error.message));
  }
  byId("ask").disabled = false;
});
