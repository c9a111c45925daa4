import { fork } from 'node:child_process';
import { adopt, kill } from '../support/children';
import { type Deployment, startStandalone } from '../support/deployment';
import { compiled } from '../support/paths';
import { QUICK_START } from '../support/quick-start/options';

export class App {
  readonly child;
  private readonly waiting = new Map<number, (outcome: any) => void>();

  constructor(task: object) {
    this.child = adopt(
      fork(compiled('test/cache/app-process'), [JSON.stringify(task)], { execArgv: QUICK_START }),
    );
    this.child.on('message', ([ticket, outcome]: any[]) => this.waiting.get(ticket)!(outcome));
  }

  /** Calls a method of the app's cache. */
  call(method: string, ...args: unknown[]) {
    return new Promise<any>((resolve, reject) => {
      const ticket = this.waiting.size;
      this.waiting.set(ticket, ({ value, error }) => (error ? reject(new Error(error)) : resolve(value)));
      this.child.send([ticket, method, ...args]);
    });
  }
}

/** Runs `body` with `count` application processes and the database that they load from. */
export async function withFleet(
  deployment: Deployment,
  count: number,
  options: object,
  body: (apps: App[], rows: Deployment['redis']) => Promise<void>,
) {
  const database = await startStandalone();
  const apps = Array.from(
    { length: count },
    () => new App({ site: deployment.site, database: database.site, options }),
  );
  try {
    // A process that is still starting up can miss a deadline.
    await Promise.all(
      apps.map((app) =>
        app
          .call('audit')
          .catch(() => app.call('audit'))
          .then(() => app.call('get', 'warm-up')),
      ),
    );
    await body(apps, database.redis);
  } finally {
    await Promise.all([...apps.map(({ child }) => kill(child)), database.stop()]);
  }
}
