import { createHash } from 'node:crypto';
import { LRUCache } from 'lru-cache';
import { EVAL_OF_TEXT, EVALS, LISTS_KEYS } from '../../commands/command-lists';
import { type Bytes, toBytes } from '../../redis/bytes';
import { optionAt } from '../../redis/command-options';
import type { Connection } from '../../redis/connection';
import type { CommandWords, Relay, Request } from '../../redis/transport';
import { type Reading, readScript } from './reading';
import { wrapped } from './wrapper';

// keyshard needs a script's text to run it on a sharded key, and Redis does not give that back. So the process
// remembers the texts that pass through it. An EVALSHA of any other script on a sharded key gets NOSCRIPT, as if
// Redis had forgotten the script.

const MOST_BYTES_REMEMBERED = 32_000_000;
/** About what a script takes here, beside its text. */
const OVERHEAD_BYTES = 2000;

function sha1Of(text: Bytes): string {
  return createHash('sha1').update(text, 'latin1').digest('hex');
}

/** A script of the application's. */
export class UserScript {
  readonly sha: Bytes;
  /** The connections that have been sent its wrapped text. */
  readonly sentOn = new WeakSet<Connection>();
  private isListing: boolean | undefined;
  private read: { reading: Reading | undefined; wrappedSha?: Bytes } | undefined;

  constructor(readonly text: Bytes) {
    this.sha = sha1Of(text) as Bytes;
  }

  /** Undefined if it is not Lua. */
  get reading(): Reading | undefined {
    this.read ??= { reading: readScript(this.text) };
    return this.read.reading;
  }

  /** Whether a wrapper would see every command that it runs. */
  get isTransparent(): boolean {
    return this.reading !== undefined && this.reading.backDoor === undefined;
  }

  /** Whether its text has a call of SCAN, KEYS or RANDOMKEY, which a wrapper could intercept. */
  get listsKeys(): boolean {
    if (!this.isTransparent) return false;
    this.isListing ??= this.reading!.calls.some(
      ([name]) => typeof name === 'object' && 'text' in name && LISTS_KEYS.has(name.text.toUpperCase()),
    );
    return this.isListing;
  }

  /** The text that runs it on sharded keys. It is long and seldom sent, so it is not kept. */
  get wrappedText(): Bytes {
    return wrapped(this.text, this.reading);
  }

  get wrappedSha(): Bytes {
    const sha = this.read?.wrappedSha ?? (sha1Of(this.wrappedText) as Bytes);
    this.read!.wrappedSha = sha;
    return sha;
  }
}

const bySha = new Map<string, UserScript>();
const byText = new LRUCache<Bytes, UserScript>({
  maxSize: MOST_BYTES_REMEMBERED,
  sizeCalculation: ({ text }) => text.length + OVERHEAD_BYTES,
  dispose: ({ sha }) => bySha.delete(sha),
});

function remembered(text: Bytes): UserScript {
  let script = byText.get(text);
  if (!script) {
    script = new UserScript(text);
    byText.set(text, script);
    if (byText.has(text)) bySha.set(script.sha, script);
  }
  return script;
}

function scriptWithSha(relay: Relay<unknown>, sha: string | Buffer): UserScript | undefined {
  const digest = String(sha).toLowerCase();
  const text = bySha.get(digest)?.text ?? relay.definedScript?.(digest)?.text;
  return text === undefined ? undefined : remembered(text);
}

/** Remembers the text in an EVAL or a SCRIPT LOAD, and forgets all texts at a SCRIPT FLUSH. */
export function noteScripts({ name, args }: CommandWords): void {
  const subcommand = name === 'SCRIPT' ? optionAt(args, 0) : undefined;
  if (subcommand === 'FLUSH') byText.clear();
  const text = args[subcommand === 'LOAD' ? 1 : 0];
  const hasText = subcommand === 'LOAD' || name === 'EVAL' || name === 'EVAL_RO';
  if (hasText && text !== undefined) remembered(toBytes(text));
}

const scriptsByRequest = new WeakMap<CommandWords, UserScript | undefined>();

/**
 * As `scriptOf`, but it does not record its answer for the request. That is cheaper for a command that goes straight
 * through.
 */
export function peekScript(relay: Relay<unknown>, request: CommandWords): UserScript | undefined {
  const { name, args } = request;
  if (!EVALS.has(name) || args.length === 0) return undefined;
  if (scriptsByRequest.has(request)) return scriptsByRequest.get(request);
  return EVAL_OF_TEXT.has(name) ? scriptWithSha(relay, args[0]!) : remembered(toBytes(args[0]!));
}

/**
 * The script that a command of the EVAL family runs, if its text is known. The first answer for a request is kept,
 * since ioredis may swap the request's SHA1 and text as it sends it.
 */
export function scriptOf(relay: Relay<unknown>, request: CommandWords): UserScript | undefined {
  const script = peekScript(relay, request);
  if (EVALS.has(request.name)) scriptsByRequest.set(request, script);
  return script;
}

export function isScriptExists({ name, args }: CommandWords): boolean {
  return name === 'SCRIPT' && optionAt(args, 0) === 'EXISTS';
}

/**
 * Answers SCRIPT EXISTS. A script counts as existing only if its text is known here too, since a client that asks
 * first would otherwise never send the text.
 */
export async function askWhichExist<Raw>(relay: Relay<Raw>, request: Request<Raw>): Promise<Raw> {
  const { replies } = relay;
  const areKnown = request.args.slice(1).map((sha) => scriptWithSha(relay, sha) !== undefined);
  const answers = replies.itemsOf(await request.send())!;
  return replies.list(answers.map((answer, at) => (areKnown[at] ? answer : replies.encode(0, 'integer'))));
}
