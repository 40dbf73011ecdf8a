// The opencode plugin that brings each tool call to chiton.

import { denialOf, type Message, newsAfter, type Rule } from "./chiton-link.ts";

type Permissions = Record<string, string | Record<string, string>>;

interface Holder {
  permission?: Permissions | string;
}

interface Config extends Holder {
  agent?: Record<string, Holder | undefined>;
}

interface Call {
  tool: string;
  callID: string;
  sessionID: string;
}

interface BusEvent {
  type: string;
  properties: { sessionID?: string; info?: { id: string; parentID?: string } };
}

interface Hooks {
  event(input: { event: BusEvent }): Promise<void>;
  config(config: Config): Promise<void>;
  "chat.params"(input: { sessionID: string; agent: string }): Promise<void>;
  "tool.execute.before"(call: Call, output: { args: unknown }): Promise<void>;
  "tool.execute.after"(call: Call, result: { output?: string }): Promise<void>;
  "chat.message"(input: { sessionID: string; agent?: string }, output: { parts: { text?: string }[] }): Promise<void>;
}

function table<T>(value: string | Record<string, T>): [string, T | string][] {
  return typeof value === "string" ? [["*", value]] : Object.entries(value);
}

/** Returns the rules as they were. Those that ask now allow, since chiton asks first. */
function takeAsks(holder: Holder, first: Permissions = {}): Rule[] {
  const rules: Rule[] = [];
  const changed = { ...first };
  for (const [name, patterns] of table(holder.permission ?? {})) {
    const entries = table(patterns);
    rules.push(...entries.map(([pattern, action]): Rule => [name, pattern, action]));
    // No call stands for this prompt, so chiton could not ask in its place.
    const kept = name === "doom_loop" ? "ask" : "allow";
    const actions = entries.map(([pattern, action]) => [pattern, action === "ask" ? kept : action] as const);
    changed[name] = typeof patterns === "string" ? actions[0][1] : Object.fromEntries(actions);
  }
  holder.permission = changed;
  return rules;
}

/** opencode's own defaults ask about these, as chiton does. The `?` keeps the keys apart from the user's. */
const ASKED_BY_CHITON: Permissions = { "rea?": { "*.env": "allow", "*.env.*": "allow" }, "external_director?": "allow" };

/** Kilo's main agent asks about commands by default. The user's rules come after this, and so still decide. */
function allowKilosCommands(config: Config): void {
  const main = ((config.agent ??= {}).code ??= {});
  const own = [config.permission, main.permission].flatMap((permission) => table(permission ?? {}));
  main.permission = { "bas?": "allow", ...Object.fromEntries(own) };
}

export async function Chiton({ directory }: { directory: string }): Promise<Hooks> {
  let shared: Rule[] = [];
  const rulesOfAgent = new Map<string, Rule[]>();
  const agentOfSession = new Map<string, string>();
  const subAgents = new Set<string>();
  const sender = (id: string): Partial<Message> =>
    subAgents.has(id) ? { agent_id: id, agent_type: agentOfSession.get(id) } : { session_id: id };
  return {
    async event({ event: { type, properties } }) {
      if (type === "session.created" && properties.info?.parentID) subAgents.add(properties.info.id);
      if (type === "session.idle") await newsAfter({ hook_event_name: "Stop", ...sender(properties.sessionID ?? "") });
    },
    async config(config) {
      shared = takeAsks(config, ASKED_BY_CHITON);
      for (const [name, agent] of Object.entries(config.agent ?? {})) {
        if (agent) rulesOfAgent.set(name, takeAsks(agent));
      }
      if (process.env.KILO_CONFIG_CONTENT) allowKilosCommands(config);
    },
    async "chat.params"({ sessionID, agent }) {
      if (!["title", "summary", "compaction"].includes(agent)) agentOfSession.set(sessionID, agent);
    },
    async "tool.execute.before"({ tool, callID, sessionID }, { args }) {
      const call = { tool_name: tool, tool_use_id: callID, tool_input: args, cwd: directory, ...sender(sessionID) };
      const agent = agentOfSession.get(sessionID) ?? "build";
      const limits = { permission_mode: agent, permission: [...shared, ...(rulesOfAgent.get(agent) ?? [])] };
      const denial = await denialOf({ ...call, ...limits });
      if (denial !== null) throw new Error(denial);
    },
    async "tool.execute.after"({ callID }, result) {
      const news = await newsAfter({ hook_event_name: "PostToolUse", tool_use_id: callID, tool_response: result });
      if (news) result.output = (result.output ?? "") + news;
    },
    async "chat.message"({ sessionID, agent }, { parts }) {
      const prompt = parts.map((part) => part.text ?? "").join(" ");
      const last = parts.filter((part) => part.text !== undefined).at(-1);
      const about = { prompt, permission_mode: agent, ...sender(sessionID) };
      if (last) last.text += await newsAfter({ hook_event_name: "UserPromptSubmit", ...about });
    },
  };
}
