import { type ChildProcess, fork } from 'node:child_process';
import { once } from 'node:events';
import { adopt, kill } from '../support/children';
import { compiled } from '../support/paths';
import { QUICK_START } from '../support/quick-start/options';
import type { KeyEvent } from './history';
import type { KeyAction } from './key-actions';
import type { RunnerTask } from './runner-process';
import type { WriterReport, WriterTask } from './writer-process';

function start(file: string, mutation = '') {
  return adopt(
    fork(compiled(`test/faults/${file}`), [], {
      execArgv: QUICK_START,
      env: { ...process.env, MUTATION: mutation },
    }),
  );
}

export class WriterProcess {
  readonly child: ChildProcess;
  isFrozen = false;

  constructor(mutation?: string) {
    this.child = start('writer-process', mutation);
  }

  begin(task: WriterTask) {
    this.child.send(task);
  }

  /** Has it rest for `restMs` after each call, until this is called with 0. */
  pace(restMs: number) {
    this.child.send({ restMs });
  }

  count() {
    return this.ask<{ calls: number; errors: number }>('count');
  }

  async act(action: KeyAction) {
    const { event, failure } = await this.ask<{ event: KeyEvent | null; failure?: string }>({ action });
    if (failure) throw new Error(failure);
    return event;
  }

  stop() {
    this.freeze(false);
    return this.ask<WriterReport>('stop');
  }

  freeze(isFrozen: boolean) {
    this.isFrozen = isFrozen;
    this.child.kill(isFrozen ? 'SIGSTOP' : 'SIGCONT');
  }

  private async ask<Reply>(question: string | object) {
    this.child.send(question);
    return (await once(this.child, 'message'))[0] as Reply;
  }
}

/** Runner processes that wait for a task. Starting one takes longer than most tasks do. */
export class RunnerPool {
  private readonly idle: ChildProcess[] = [];

  constructor(private readonly mutation?: string) {}

  /** Resolves once `count` processes have started and are idle. */
  async prepare(count: number) {
    const missing = Math.max(0, count - this.idle.length);
    const started = Array.from({ length: missing }, () => start('runner-process', this.mutation));
    this.idle.push(...started);
    await Promise.all(started.map((child) => once(child, 'message')));
  }

  take() {
    return this.idle.pop() ?? start('runner-process', this.mutation);
  }

  giveBack(child: ChildProcess) {
    this.idle.push(child);
  }

  async stop() {
    await Promise.all(this.idle.splice(0).map(kill));
  }
}

/** One task of a runner. Once the task is over, its process is no longer this object's to signal. */
export class RunnerProcess {
  /** 'done', 'killed', or an error's code and message. */
  readonly outcome: Promise<string>;
  readonly halted: Promise<void>;
  isOver = false;
  private isKilled = false;
  private readonly child: ChildProcess;

  constructor(task: RunnerTask, pool: RunnerPool) {
    this.child = pool.take();
    let onHalt = () => {};
    const hasHalted = new Promise<'halted'>((resolve) => (onHalt = () => resolve('halted')));
    this.outcome = this.follow(onHalt).then((outcome) => {
      this.isOver = true;
      if (outcome === 'done' && !this.isKilled) pool.giveBack(this.child);
      return outcome;
    });
    this.halted = Promise.race([hasHalted, this.outcome]).then((first) => {
      if (task.trap && first !== 'halted')
        throw new Error(`The ${task.job} ended before ${task.trap.step}: ${first}`);
    });
    // Nobody waits for the halt of a runner that is killed because its run has failed.
    this.halted.catch(() => undefined);
    this.child.send(task);
  }

  freeze() {
    if (!this.isOver) this.child.kill('SIGSTOP');
  }

  go() {
    if (this.isOver) return;
    this.child.kill('SIGCONT');
    if (this.child.connected) this.child.send('go', () => undefined);
  }

  async kill() {
    if (this.isOver) return;
    this.isKilled = true;
    await kill(this.child);
  }

  /** Resolves to the outcome. The process lives on only after 'done'. */
  private follow(onHalt: () => void) {
    const { child } = this;
    return new Promise<string>((resolve) => {
      let failure = 'killed';
      const onClose = () => resolve(failure);
      const onMessage = (message: string) => {
        if (message === 'halted') onHalt();
        else if (message === 'done' && !this.isKilled) {
          child.off('message', onMessage).off('close', onClose);
          resolve(message);
        } else if (message !== 'ready') failure = message;
      };
      child.on('message', onMessage).on('close', onClose);
    });
  }
}
