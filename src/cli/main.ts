#!/usr/bin/env node
import { readFileSync } from 'node:fs';
import { Command, CommanderError } from 'commander';
import { hasCode, KeyshardError, messageOf } from '../errors';
import { isConnectionFailure, isReplyError } from '../redis/failures';
import '../structures/keepers';
import { hideArguments, hideCredentials } from './address';
import { addAbort } from './commands/abort';
import { addBench } from './commands/bench';
import { addCleanup } from './commands/cleanup';
import { addDelete } from './commands/delete';
import { addForget } from './commands/forget';
import { addHot } from './commands/hot';
import { addMaintain } from './commands/maintain';
import { addMigrate } from './commands/migrate';
import { addPauseAndResume } from './commands/pause';
import { addProxy } from './commands/proxy';
import { addRepair } from './commands/repair';
import { addScan } from './commands/scan';
import { addSplit } from './commands/split';
import { addStatus } from './commands/status';
import { printLines } from './output';

const REFUSED = 1;
const BAD_USAGE_OR_NO_CONNECTION = 2;

function complain(message: string): void {
  printLines(process.stderr, [`keyshard: ${hideCredentials(message)}`]);
}

function complainOfUsage(text: string): void {
  const message = hideArguments(text).replace(/^error: /, '');
  complain(message.trim().replaceAll('\n', ' '));
}

function packageVersion(): string {
  const text = readFileSync(require.resolve('keyshard/package.json'), 'utf8');
  return (JSON.parse(text) as { version: string }).version;
}

function createProgram(): Command {
  const program = new Command('keyshard')
    .description('Cure Redis big keys and hot keys')
    .version(packageVersion())
    .exitOverride()
    .configureOutput({ outputError: complainOfUsage });
  for (const add of [
    addScan,
    addHot,
    addSplit,
    addStatus,
    addPauseAndResume,
    addAbort,
    addCleanup,
    addForget,
    addRepair,
    addMigrate,
    addMaintain,
    addBench,
    addDelete,
    addProxy,
  ]) {
    add(program);
  }
  return program;
}

/** Prints an error: one line if it is of an expected kind, and otherwise its stack. */
function report(error: unknown): void {
  // Commander has printed its own already.
  if (error instanceof CommanderError) return;
  const isExpected = error instanceof KeyshardError || isReplyError(error) || isConnectionFailure(error);
  if (isExpected) complain(messageOf(error));
  else console.error(hideCredentials((error as Error).stack ?? messageOf(error)));
  if (error instanceof KeyshardError) printLines(process.stderr, error.commands ?? []);
}

function exitCodeFor(error: unknown): number {
  if (error instanceof CommanderError) return error.exitCode === 0 ? 0 : BAD_USAGE_OR_NO_CONNECTION;
  const isUsageOrConnection =
    hasCode(error, 'INVALID_ARGUMENT', 'BAD_MIGRATION', 'UNAVAILABLE') || isConnectionFailure(error);
  return isUsageOrConnection ? BAD_USAGE_OR_NO_CONNECTION : REFUSED;
}

// A reader such as `head` may leave early. That must not kill a move halfway.
for (const stream of [process.stdout, process.stderr]) stream.on('error', () => undefined);

createProgram()
  .parseAsync()
  .catch((error: unknown) => {
    report(error);
    process.exitCode = exitCodeFor(error);
  });
