// A chat on Vercel's AI SDK. Its argument is what `tests/clients/apps.py` describes; it prints the replies.

import { createOpenAI } from "@ai-sdk/openai";
import { convertToModelMessages, generateText, readUIMessageStream, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const { url, key, model, instructions, questions, stream, stop, found, options } = JSON.parse(process.argv[2]);

// The SDK cannot send a field of Turnstile's own. So `extra_body` stands in for a default in the server's settings.
const withExtraBody = (address, request) =>
  fetch(address, { ...request, body: JSON.stringify({ ...JSON.parse(request.body), ...options.extra_body }) });

const settings = {
  model: createOpenAI({ baseURL: url, apiKey: key, fetch: options.extra_body && withExtraBody })(model),
  system: instructions,
  tools: { look: tool({ inputSchema: z.object({ word: z.string() }), execute: ({ word }) => found[word] }) },
  stopWhen: stepCountIs(5),
  providerOptions: { openai: options },
};
const messages = [];

async function whole(question) {
  messages.push({ role: "user", content: question });
  const { text, response } = await generateText({ ...settings, messages });
  messages.push(...response.messages);
  return text;
}

// As `useChat` and its route do: the page keeps what it has been shown, and sends it all with the next question.
async function streamed(question) {
  messages.push({ role: "user", parts: [{ type: "text", text: question }] });
  const button = new AbortController();
  const result = streamText({
    ...settings,
    messages: await convertToModelMessages(messages),
    abortSignal: button.signal,
  });
  const text = (message) => message.parts.findLast((part) => part.type === "text")?.text;
  let shown;
  for await (shown of readUIMessageStream({ stream: result.toUIMessageStream(), terminateOnError: true })) {
    if (stop && text(shown)?.includes(stop)) button.abort();
  }
  messages.push(shown);
  return text(shown);
}

const replies = [];
for (const question of questions) replies.push(await (stream ? streamed : whole)(question));
console.log(JSON.stringify(replies));
