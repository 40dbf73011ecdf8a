// The opencode plugin that brings each tool call to chiton.

import { connect } from "node:net";

interface Message {
  hook_event_name: "PreToolUse" | "PostToolUse" | "UserPromptSubmit";
  tool_name?: string;
  tool_use_id?: string;
  tool_input?: unknown;
  cwd?: string;
  prompt?: string;
}

interface Call {
  tool: string;
  callID: string;
}

interface Hooks {
  "tool.execute.before"(call: Call, output: { args: unknown }): Promise<void>;
  "tool.execute.after"(call: Call): Promise<void>;
  "chat.message"(input: unknown, output: { parts: { text?: string }[] }): Promise<void>;
}

/** Resolves to the reason if the call is denied. */
async function send(message: Message): Promise<string | null> {
  const reply = await new Promise<string>((resolve, reject) => {
    let text = "";
    const socket = connect({ path: `\0${process.env.CHITON_HOOK_SOCKET}` });
    socket.on("connect", () => socket.write(`${JSON.stringify(message)}\n`));
    socket.setEncoding("utf8").on("data", (piece: string) => (text += piece));
    socket.on("error", reject).on("close", () => resolve(text));
  });
  return JSON.parse(reply) as string | null;
}

export async function Chiton({ directory }: { directory: string }): Promise<Hooks> {
  return {
    async "tool.execute.before"({ tool, callID }, { args }) {
      const call = { tool_name: tool, tool_use_id: callID, tool_input: args, cwd: directory };
      const denial = await send({ hook_event_name: "PreToolUse", ...call });
      if (denial !== null) throw new Error(denial);
    },
    async "tool.execute.after"({ callID }) {
      await send({ hook_event_name: "PostToolUse", tool_use_id: callID }).catch(() => null);
    },
    async "chat.message"(_input, { parts }) {
      const prompt = parts.map((part) => part.text ?? "").join(" ");
      await send({ hook_event_name: "UserPromptSubmit", prompt }).catch(() => null);
    },
  };
}
