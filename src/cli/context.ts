import { createInterface } from 'node:readline/promises';
import { type Command, Option } from 'commander';
import { invalidArgument } from '../arguments';
import { KeyshardError } from '../errors';
import type { Observers } from '../move/runner/supervisor';
import { type Bytes, toBytes, toName } from '../redis/bytes';
import { unescapeName } from '../redis/quoting';
import { type Address, parseAddress } from './address';
import { type Client, connect, type ConnectOptions } from './connect';
import { printLines, toJson } from './output';
import { ProgressDisplay } from './progress';

export interface CommonFlags {
  url?: string;
  json?: boolean;
  yes?: boolean;
  escaped?: boolean;
  keyPrefix?: string;
}

/** What a command works with: its connection, its output and the operator. */
export class Context<Flags extends object = object> {
  readonly display = new ProgressDisplay();
  private readonly interruption = new AbortController();
  private client: Client | undefined;

  constructor(readonly flags: Flags & CommonFlags) {}

  get address(): Address {
    if (!this.flags.url) {
      throw invalidArgument('Say which Redis: pass --url redis://host:port, or set REDIS_URL.');
    }
    return parseAddress(this.flags.url);
  }

  /** Whether it has ever reached Redis. */
  get isConnected(): boolean {
    return this.client !== undefined;
  }

  /** A client with no keyPrefix, for commands on one key. They get its full name from the method `key`. */
  async connect(): Promise<Client> {
    this.client ??= await connect(this.address);
    return this.client;
  }

  /** A client with the application's keyPrefix, for commands that find keys by themselves. */
  async connectAsApplication({ takesReplica }: Pick<ConnectOptions, 'takesReplica'> = {}): Promise<Client> {
    this.client ??= await connect(this.address, { keyPrefix: this.flags.keyPrefix, takesReplica });
    return this.client;
  }

  /**
   * The full name of the key in a command-line argument, with any --key-prefix. The output shows full names, so the
   * commands that it suggests need no --key-prefix.
   */
  key(argument: string): string | Buffer {
    const { escaped, keyPrefix = '' } = this.flags;
    return escaped ? toName((toBytes(keyPrefix) + unescapeName(argument)) as Bytes) : keyPrefix + argument;
  }

  /**
   * Fires at the first SIGINT or SIGTERM, so that the work can stop cleanly. A second Ctrl-C ends the process. Reading
   * this property installs the handlers, so a command that never reads it is ended by the first.
   */
  get signal(): AbortSignal {
    for (const name of ['SIGINT', 'SIGTERM'] as const) {
      if (!process.listeners(name).includes(this.interrupt)) process.once(name, this.interrupt);
    }
    return this.interruption.signal;
  }

  get observers(): Required<Observers> {
    return { signal: this.signal, onProgress: this.display.onProgress, onNotice: this.display.onNotice };
  }

  /** Prints the plan, and returns only if the operator agrees. With --json, stdout is kept for the result. */
  async confirm(plan: readonly string[]): Promise<void> {
    printLines(this.flags.json ? process.stderr : process.stdout, plan);
    if (this.flags.yes) return;
    if (!process.stdin.isTTY || !process.stderr.isTTY) {
      throw invalidArgument('Nothing was changed. Pass --yes to go ahead without a terminal.');
    }
    const terminal = createInterface({ input: process.stdin, output: process.stderr });
    const closed = new Promise<string>((resolve) => terminal.once('close', () => resolve('')));
    const answer = await Promise.race([terminal.question('Go ahead? [y/N] ').catch(() => ''), closed]);
    terminal.close();
    if (!/^y(es)?$/i.test(answer.trim())) throw new KeyshardError('INTERRUPTED', 'Nothing was changed.');
  }

  /** Prints a command's outcome: `value` with --json, or else `lines`. */
  result(value: unknown, lines: readonly string[]): void {
    this.display.stop();
    if (this.flags.json) process.stdout.write(`${toJson(value)}\n`);
    else printLines(process.stdout, lines);
  }

  close(): void {
    this.display.stop();
    this.client?.disconnect();
  }

  private readonly interrupt = (): void => this.interruption.abort();
}

/** Adds the options that all commands share, and runs `action` with a context that is always closed. */
export function defineAction<Flags extends object = object>(
  command: Command,
  { changesData = false },
  action: (context: Context<Flags>, ...operands: string[]) => Promise<void>,
): void {
  command.addOption(
    new Option('--url <url>', 'redis://, rediss://, redis+sentinel:// or unix:// address').env('REDIS_URL'),
  );
  command.option('--key-prefix <prefix>', 'act as a client with this keyPrefix');
  command.option('--json', 'print the result as JSON');
  command.addOption(new Option('-y, --yes', 'do not ask before changing data').hideHelp(!changesData));
  if (command.registeredArguments.some((argument) => argument.name() === 'key')) {
    command.option('--escaped', 'read \\xNN and \\\\ in the key as bytes');
  }
  command.action(async () => {
    const context = new Context(command.opts<Flags & CommonFlags>());
    await action(context, ...command.args).finally(() => context.close());
  });
}
