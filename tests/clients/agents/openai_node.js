// The SDK's own tool loop, streamed, on Chat Completions.
import OpenAI from "openai";

const lookup = {
  name: "lookup",
  parameters: { type: "object", properties: { number: { type: "integer" } } },
  parse: JSON.parse,
  function: ({ number }) => `fact-${number}`,
};

const runner = new OpenAI().chat.completions.runTools(
  {
    model: "gpt-5",
    stream: true,
    messages: [{ role: "user", content: "Collect the facts." }],
    tools: [{ type: "function", function: lookup }],
  },
  { maxChatCompletions: 100 },
);
console.log(await runner.finalContent());
