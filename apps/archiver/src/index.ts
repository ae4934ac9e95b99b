import { LaneTransport, StepsController } from '@walbus/nest';
import { lockFolder } from '@walbus/diffs';
import { type ServiceOptions, serve } from '@walbus/service';
import { Archive, ArchiverSettings } from './archive';
import { Archiver } from './archiver';
import { FilesController } from './files.controller';

export function runArchiver(options: ArchiverSettings & ServiceOptions): Promise<void> {
  lockFolder(options.dir);
  const transport = new LaneTransport();
  const providers = [
    { provide: ArchiverSettings, useValue: options },
    { provide: LaneTransport, useValue: transport },
    Archive,
  ];
  return serve(
    { name: 'archiver', job: Archiver, transport, controllers: [StepsController, FilesController], providers },
    options,
  );
}
